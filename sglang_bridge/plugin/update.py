"""Takes in specroll's own pushes."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from sglang.srt.managers import io_struct

from sglang_bridge import versions
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import live_draft, models, ranks, receiver
from sglang_bridge.protocol import (
    Role,
    StagedFiles,
    UpdateWeightsRequest,
    WeightBucket,
    WeightDigests,
)
from sglang_bridge.weights.digest import combined_digest
from sglang_bridge.weights.tensors import Tensors


@dataclass
class _Push:
    name: str
    stock: Hook
    selector: str | None = None
    """Of the update session that it has open."""
    draft: Tensors = field(default_factory=dict)
    """Its buckets wait here, because a draft is loaded whole or not at all."""


_open: _Push | None = None


def _require(reply: Any) -> None:
    if not reply.success:
        raise ranks.Refusal(reply.message)


@contextmanager
def _emptied(owner: Any, queue: str) -> Iterator[None]:
    kept = getattr(owner, queue)
    setattr(owner, queue, [])
    try:
        yield
    finally:
        setattr(owner, queue, kept)


def _flush(manager: Any) -> None:
    """Queued requests hold nothing in the cache, but SGLang would refuse for their sake."""
    with ExitStack() as set_aside:
        set_aside.enter_context(_emptied(manager.scheduler.grammar_manager, "grammar_queue"))
        if not versions.installed().flushes_while_paused:
            set_aside.enter_context(_emptied(manager.scheduler, "waiting_queue"))
        flushed = manager.flush_cache(empty_cache=False)
    ranks.vote(None if flushed else "the cache cannot be flushed, as the engine is not paused")


def _close_session(manager: Any) -> None:
    if versions.installed().has_update_sessions and manager._session is not None:
        _require(manager.end_weight_update(io_struct.EndWeightUpdateReqInput()))


def _open_session(push: _Push, manager: Any, selector: str) -> None:
    """For no more than is written: its end would post-process quantised weights a second time."""
    if not versions.installed().has_update_sessions or push.selector == selector:
        return
    _close_session(manager)  # ours for the other role, or that of a trainer that died
    _require(manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput(selector=selector)))
    push.selector = selector
    # An empty update, so that SGLang can object to any, as it does with a weight cache.
    nothing = [pickle.dumps([])] * ranks.count()
    fields = {"serialized_named_tensors": nothing, "selector": selector, "flush_cache": False}
    _require(push.stock(manager, io_struct.UpdateWeightsFromTensorReqInput(**fields)))


def _load(manager: Any, push: _Push, role: Role, tensors: Tensors) -> None:
    model, mtp = models.one(manager, role), live_draft.mtp_models(manager)
    _open_session(push, manager, "all" if mtp else role)
    model.dry_run_load(tensors, ours=True)
    model.mark_dirty()
    model.write(lambda: model.load(tensors))
    for layers in mtp:
        model.write(partial(layers.load_weights, tensors.items()))


def _take(manager: Any, push: _Push, bucket: WeightBucket) -> None:
    model = models.one(manager, bucket.role)
    tensors = ranks.run_on_all_ranks(lambda: receiver.fetch(bucket))
    if isinstance(bucket, StagedFiles):  # whole, and vetted already
        _load(manager, push, bucket.role, tensors)
    elif bucket.role == "draft":
        push.draft |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    else:
        ranks.run_on_all_ranks(lambda: model.check(tensors, ours=True, whole=False))
        _load(manager, push, "target", tensors)
    if manager.tp_worker.model_runner.device == "cuda":
        ranks.run_on_all_ranks(torch.cuda.synchronize)  # the trainer frees its buffer on our answer


def _verify(manager: Any, seals: dict[Role, str]) -> WeightDigests:
    held = models.weight_digests(manager, seals)
    for role, expected in seals.items():
        models.one(manager, role).finish_update(
            verified=combined_digest(held.roles[role].shards) == expected
        )
    return models.weight_digests(manager, ()).model_copy(update={"roles": held.roles})


def _update_weights(stock: Hook, manager: Any, request: Any) -> WeightDigests:
    global _open
    models.require_awake(manager)
    ours = UpdateWeightsRequest.model_validate_json(request.serialized_named_tensors[0])
    if _open is None or _open.name != ours.push:
        if ours.parcels or request.weight_version is not None:
            _flush(manager)  # nothing can fill the cache again before the engine resumes
        _open = _Push(ours.push, stock)
    push = _open
    for bucket in ours.parcels:
        _take(manager, push, bucket)
    if ours.seals is None:
        return models.weight_digests(manager, ())
    _open = None
    if push.draft and "draft" in ours.seals:
        draft = models.one(manager, "draft")
        ranks.run_on_all_ranks(lambda: draft.check(push.draft, ours=True, whole=True))
        _load(manager, push, "draft", push.draft)
    if push.selector:
        _close_session(manager)
    if request.weight_version is not None and versions.installed().has_update_sessions:
        manager.record_weight_version_after_update(request.weight_version)
    return _verify(manager, ours.seals)


def update_weights(stock: Hook, manager: Any, request: Any) -> Any:
    try:
        held = _update_weights(stock, manager, request)
    except BaseException:
        receiver.leave_group()
        raise
    return io_struct.UpdateWeightsFromTensorReqOutput(success=True, message=held.model_dump_json())
