"""Sends each weight update to the one model that it is meant for."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqOutput

from draft import DraftError
from sglang_bridge import versions
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import live_draft
from sglang_bridge.plugin.staged import open_push
from sglang_bridge.protocol import STAGED_FORMAT, StagedPush

MANAGER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


def _route(original: Hook, manager: Any, request: Any) -> Any:
    """Keep the EAGLE3 draft out of every update that doesn't name it."""
    draft = live_draft.current()
    if draft is None:
        return original(manager, request)
    if getattr(request, "selector", None) == "draft":  # only some routes have a selector
        reply = original(manager, request)
        try:
            draft.refresh_map()
        except DraftError as error:
            reply.success, reply.message = False, f"{error}. The old map stays; push again."
        return reply
    draft_worker, manager.draft_worker = manager.draft_worker, None
    try:
        return original(manager, request)
    finally:
        manager.draft_worker = draft_worker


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


def _route_tensors(original: Hook, manager: Any, request: Any) -> Any:
    if request.load_format != STAGED_FORMAT:
        return _route(original, manager, request)
    try:
        push = StagedPush.model_validate_json(request.serialized_named_tensors[0])
        model, tensors = open_push(push, manager.tp_worker.model_runner.model)
    except Exception as error:  # whatever escapes a handler kills the engine
        return UpdateWeightsFromTensorReqOutput(success=False, message=f"Push refused: {error}.")

    # An empty stock update does SGLang's own checks, cache flush and version bookkeeping.
    # No forward pass can run between it and the load.
    request.load_format = None
    request.serialized_named_tensors = [pickle.dumps([])] * manager.tp_cpu_group.size()
    with _waiting_requests_set_aside(manager.scheduler):
        reply = _route(original, manager, request)
    if reply.success:
        model.load_weights(tensors.items())
        if push.role == "draft" and (draft := live_draft.current()):
            draft.refresh_map()
    return reply


HOOKS: dict[str, Hook] = {
    f"{MANAGER}.update_weights_from_tensor": _route_tensors,
    f"{MANAGER}.update_weights_from_distributed": _route,
    f"{MANAGER}.update_weights_from_disk": _route,
    f"{MANAGER}.update_weights_from_ipc": _route,
}
