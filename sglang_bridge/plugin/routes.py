"""Sends each weight update to the one model that it is meant for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers import io_struct

from sglang_bridge import versions
from sglang_bridge.hooks import MANAGER, Hook
from sglang_bridge.plugin import external_updates, live_draft, models, ranks, update
from sglang_bridge.protocol import LOAD_FORMAT


def _without_draft(original: Hook, manager: Any, request: Any) -> Any:
    draft_worker, manager.draft_worker = manager.draft_worker, None
    try:
        return original(manager, request)
    finally:
        manager.draft_worker = draft_worker


def _to_target(original: Hook, manager: Any, request: Any) -> Any:
    reply = _without_draft(original, manager, request)
    if reply.success:
        models.one(manager, "target").is_in_mid_push = not request.flush_cache
    return reply


def _tensors(original: Hook, manager: Any, request: Any) -> Any:
    if request.load_format == LOAD_FORMAT:
        return update.update_weights(original, manager, request)
    return _guarded(original, manager, request)


def _guarded(original: Hook, manager: Any, request: Any) -> Any:
    if versions.installed().has_update_sessions and request.selector == "draft":
        return external_updates.ExternalUpdate(models.one(manager, "draft"), whole=True).run(
            original, manager, request
        )
    target = external_updates.ExternalUpdate(models.one(manager, "target"), whole=False)
    return target.run(partial(_to_target, original), manager, request)


def _disk(original: Hook, manager: Any, request: Any) -> Any:
    target = models.one(manager, "target")
    tensors = external_updates.validate_checkpoint(target, request)
    try:
        reply = _to_target(original, manager, request)
    except Exception:  # in a load that could not be rehearsed, with some weights written
        target.mark_dirty()
        raise
    if reply.success:
        target.note_rewritten(tensors)
    return reply


def _resumed(original: Hook, *args: Any, **kwargs: Any) -> Any:
    models.end_foreign_push()
    return original(*args, **kwargs)


def _route(handle: Hook, failure: Callable[..., Any]) -> Hook:
    def hook(original: Hook, manager: Any, request: Any) -> Any:
        ours = handle is _tensors and request.load_format == LOAD_FORMAT
        if not ours and live_draft.current() is None:
            return original(manager, request)
        try:
            return handle(original, manager, request)
        except ranks.Refusal as refusal:
            return failure(success=False, message=f"Push refused: {refusal}.")
        except Exception as error:  # whatever escapes a handler kills the engine
            return failure(success=False, message=f"Push failed: {ranks.describe(error)}.")

    return hook


HOOKS: dict[str, Hook] = {
    "managers.scheduler.Scheduler.continue_generation": _resumed,
    f"{MANAGER}.update_weights_from_tensor": _route(
        _tensors, io_struct.UpdateWeightsFromTensorReqOutput
    ),
    f"{MANAGER}.update_weights_from_distributed": _route(
        _guarded, io_struct.UpdateWeightsFromDistributedReqOutput
    ),
    f"{MANAGER}.update_weights_from_disk": _route(_disk, io_struct.UpdateWeightFromDiskReqOutput),
    f"{MANAGER}.update_weights_from_ipc": _route(
        _to_target, io_struct.UpdateWeightsFromIPCReqOutput
    ),
    f"{versions.installed().loading_module}._model_load_weights_direct": (
        external_updates.load_directly
    ),
}
