"""Loads specroll's pushes into a paused engine, and verifies them by digest."""

import pickle
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.managers import io_struct

from sglang_bridge import versions
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import models, prefix_cache, ranks, receiver, speculation, staged
from sglang_bridge.protocol import (
    Digests,
    Role,
    StagedFiles,
    UpdateWeightsRequest,
    WeightBucket,
    WeightDigests,
)
from sglang_bridge.weights import delta
from sglang_bridge.weights.digest import combined_digest
from sglang_bridge.weights.tensors import Tensors


@dataclass
class _Push:
    """The state of one push, which can span several requests."""

    name: str
    original: Hook
    """SGLang's handler for `update_weights_from_tensor`."""
    selector: str | None = None
    """The selector of the SGLang update session that this push has open, if any."""
    draft: Tensors = field(default_factory=dict)
    """The tensors so far of a draft that `loads_whole`."""
    deltas: list[delta.Delta] = field(default_factory=list)
    """The staged deltas of a target that `takes_deltas_last`."""


_current_push: _Push | None = None


def _require_success(reply: Any) -> None:
    if not reply.success:
        raise ranks.Refusal(reply.message)


def _flush_cache(manager: Any) -> None:
    """Flushes the prefix cache, with queued requests hidden.

    They hold nothing in the cache, but SGLang would refuse to flush because of them.
    """
    scheduler = manager.scheduler
    with ExitStack() as set_aside:
        set_aside.enter_context(patch.object(scheduler.grammar_manager, "grammar_queue", []))
        if not versions.installed().flushes_while_paused:
            set_aside.enter_context(patch.object(scheduler, "waiting_queue", []))
        flushed = manager.flush_cache(empty_cache=False)
    ranks.raise_if_any_failed(
        None if flushed else "the cache cannot be flushed, as the engine is not paused"
    )


def _close_session(manager: Any) -> None:
    if models.is_in_session(manager):
        _require_success(manager.end_weight_update(io_struct.EndWeightUpdateReqInput()))


def _open_session(push: _Push, manager: Any, selector: str) -> None:
    """Opens an SGLang weight-update session for only the model being written.

    Closing a session post-processes every model that it covers, which must not happen twice to
    quantised weights.
    """
    if not versions.installed().has_update_sessions or push.selector == selector:
        return
    _close_session(manager)  # this push's for the other role, or that of a trainer that died
    _require_success(
        manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput(selector=selector))
    )
    push.selector = selector
    # An empty update lets SGLang refuse if it takes no updates at all, as with a weight cache.
    nothing = [pickle.dumps([])] * ranks.count()
    fields = {"serialized_named_tensors": nothing, "selector": selector, "flush_cache": False}
    _require_success(push.original(manager, io_struct.UpdateWeightsFromTensorReqInput(**fields)))


def _load(manager: Any, push: _Push, role: Role, tensors: Tensors) -> None:
    """Writes validated tensors, and any deltas among them, into the model with this role."""
    tensors, deltas = delta.separate(tensors)
    model = models.one(manager, role)
    # MTP layers that are one of several drafts have no layout, and get the target's stream.
    chained = [] if "draft" in models.of(manager) else speculation.in_target
    if unloadable := model.validator.layout.unloadable:
        raise ranks.Refusal(f"SGLang has rearranged {unloadable}, and cannot load it again")
    if model.is_repacked:  # ending the session repacks it again, whatever has been loaded
        model.mark_dirty()
    _open_session(push, manager, "all" if chained else role)
    model.dry_run_load(tensors, strict=True)
    model.mark_dirty()
    if tensors:
        model.write(lambda: model.load(tensors))
    if deltas:
        model.write(lambda: model.apply(deltas))
    for runner in chained:
        model.write(partial(runner.model.load_weights, tensors.items()))


def _receive_bucket(manager: Any, push: _Push, bucket: WeightBucket) -> None:
    """Fetches a bucket and loads it. A draft that `loads_whole` waits until the push ends."""
    model = models.one(manager, bucket.role)
    tensors = ranks.run_on_all_ranks(lambda: receiver.fetch(bucket))
    if isinstance(bucket, StagedFiles):  # validated already
        if bucket.role == "target" and model.takes_deltas_last:
            tensors, push.deltas = delta.separate(tensors)
        _load(manager, push, bucket.role, tensors)
    elif model.loads_whole:
        push.draft |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    else:
        # Reading the values would lengthen the pause. The trainer has, and the digests cover them.
        whole_tensors = delta.separate(tensors)[0]
        ranks.run_on_all_ranks(lambda: model.validator.check(whole_tensors, {}, strict=True))
        _load(manager, push, bucket.role, tensors)
    if manager.tp_worker.model_runner.device == "cuda":
        ranks.run_on_all_ranks(torch.cuda.synchronize)  # the trainer frees its buffer on the reply


def _verify(manager: Any, push: _Push, expected_digests: dict[Role, str]) -> WeightDigests:
    """Digests each model in `expected_digests`, and records whether it matches."""
    local: dict[Role, Digests] = {}
    if push.deltas:
        local["target"] = models.one(manager, "target").apply_last(push.deltas)
    actual = models.weight_digests(manager, expected_digests, local)
    for role, expected in expected_digests.items():
        found = actual.roles[role]
        is_right = combined_digest(found.shards) == expected and not found.stale
        models.one(manager, role).finish_update(verified=is_right)
    return models.weight_digests(manager, ()).model_copy(update={"roles": actual.roles})


def _update_weights(original: Hook, manager: Any, request: Any) -> WeightDigests:
    global _current_push
    models.require_awake(manager)
    update = UpdateWeightsRequest.model_validate_json(request.serialized_named_tensors[0])
    if _current_push is None or _current_push.name != update.push:
        if update.buckets or request.weight_version is not None or prefix_cache.is_stale():
            _flush_cache(manager)  # nothing can fill the cache again before the engine resumes
        _current_push = _Push(update.push, original)
    push = _current_push
    for bucket in update.buckets:
        _receive_bucket(manager, push, bucket)
    if update.expected_digests is None:
        return models.weight_digests(manager, ())
    _current_push = None
    if push.draft and "draft" in update.expected_digests:
        draft = models.one(manager, "draft")
        ranks.run_on_all_ranks(lambda: draft.check(push.draft, strict=True, whole=True))
        _load(manager, push, "draft", push.draft)
    if push.selector:
        _close_session(manager)
    if request.weight_version is not None and versions.installed().records_weight_versions:
        manager.record_weight_version_after_update(request.weight_version)
    digests = _verify(manager, push, update.expected_digests)
    staged.release(keep_mapped=not digests.unverified)
    receiver.release_gpu_buffer()
    return digests


def update_weights(original: Hook, manager: Any, request: Any) -> Any:
    """Handles one `UpdateWeightsRequest`, and returns SGLang's reply with the digests in it.

    On a failure the engine leaves the broadcast group, so that the trainer's send fails too.
    """
    try:
        digests = _update_weights(original, manager, request)
    except BaseException:
        receiver.leave_group()
        raise
    return io_struct.UpdateWeightsFromTensorReqOutput(
        success=True, message=ranks.said_once(digests.model_dump_json())
    )
