"""Takes in specroll's own pushes."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.managers import io_struct

from sglang_bridge import versions
from sglang_bridge.digest import seal
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import inbox, live_draft, models, ranks
from sglang_bridge.protocol import Delivery, Holdings, Parcel, Role, Stage
from sglang_bridge.tensors import Tensors


@dataclass
class _Push:
    name: str
    draft: Tensors = field(default_factory=dict)
    """Its buckets wait here, because a draft is loaded whole or not at all."""


_open: _Push | None = None


def _require(reply: Any) -> None:
    if not reply.success:
        raise ranks.Refusal(reply.message)


@contextmanager
def _waiting_requests_set_aside(scheduler: Any) -> Iterator[None]:
    """They hold nothing in the cache, so they need not stand in the way of its flush."""
    if versions.installed().flushes_while_paused:
        yield
        return
    waiting, scheduler.waiting_queue = scheduler.waiting_queue, []
    try:
        yield
    finally:
        scheduler.waiting_queue = waiting


def _update_nothing(stock: Hook, manager: Any, request: Any, **fields: Any) -> None:
    """An empty update, for SGLang's own checks, cache flush and version bookkeeping."""
    empty = copy(request)
    empty.load_format = None
    empty.serialized_named_tensors = [pickle.dumps([])] * len(request.serialized_named_tensors)
    for name, value in fields.items():
        setattr(empty, name, value)
    with _waiting_requests_set_aside(manager.scheduler):
        _require(stock(manager, empty))


def _begin(stock: Hook, manager: Any, request: Any) -> None:
    # A trainer that died in mid-push has left its session open, and ours takes it over.
    if versions.installed().has_update_sessions and manager._session is None:
        _require(manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput()))
    _update_nothing(stock, manager, request, flush_cache=True, weight_version=None)


def _end(stock: Hook, manager: Any, request: Any) -> None:
    if request.weight_version is not None:
        _update_nothing(stock, manager, request, flush_cache=False)
    if versions.installed().has_update_sessions:
        _require(manager.end_weight_update(io_struct.EndWeightUpdateReqInput()))


def _load(manager: Any, role: Role, tensors: Tensors) -> None:
    model, mtp = models.one(manager, role), live_draft.mtp()
    model.rehearse(tensors, ours=True)
    model.unproved = True
    model.write(lambda: model.load(tensors))
    if mtp is not None:
        model.write(lambda: mtp.load_weights(tensors.items()))


def _take(manager: Any, push: _Push, parcel: Parcel) -> None:
    model = models.one(manager, parcel.role)
    tensors = ranks.together(lambda: inbox.fetch(parcel))
    if isinstance(parcel, Stage):  # whole, and vetted already
        _load(manager, parcel.role, tensors)
    elif parcel.role == "draft":
        push.draft |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    else:
        ranks.together(lambda: model.check(tensors, ours=True, whole=False))
        _load(manager, "target", tensors)
    if manager.tp_worker.model_runner.device == "cuda":
        ranks.together(torch.cuda.synchronize)  # the trainer frees its buffer on our answer


def _verify(manager: Any, seals: dict[Role, str]) -> Holdings:
    held = models.holdings(manager, seals)
    for role, expected in seals.items():
        models.one(manager, role).unproved = seal(held.roles[role].shards) != expected
    return Holdings(roles=held.roles, unproved=models.holdings(manager, ()).unproved)


def _deliver(stock: Hook, manager: Any, request: Any) -> Holdings:
    global _open
    delivery = Delivery.model_validate_json(request.serialized_named_tensors[0])
    if _open is None or _open.name != delivery.push:
        _begin(stock, manager, request)
        _open = _Push(delivery.push)
    push = _open
    for parcel in delivery.parcels:
        _take(manager, push, parcel)
    if delivery.seals is None:
        return models.holdings(manager, ())
    _open = None
    if push.draft and "draft" in delivery.seals:
        draft = models.one(manager, "draft")
        ranks.together(lambda: draft.check(push.draft, ours=True, whole=True))
        _load(manager, "draft", push.draft)
    _end(stock, manager, request)
    return _verify(manager, delivery.seals)


def deliver(stock: Hook, manager: Any, request: Any) -> Any:
    try:
        held = _deliver(stock, manager, request)
    except BaseException:
        inbox.leave_group()
        raise
    return io_struct.UpdateWeightsFromTensorReqOutput(success=True, message=held.model_dump_json())
