"""Hooks SGLang's weight-update routes, so that each update reaches only the model it is for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers import io_struct

from sglang_bridge import versions
from sglang_bridge.hooks import MANAGER, Hook
from sglang_bridge.plugin import (
    external_updates,
    live_draft,
    models,
    prefix_cache,
    ranks,
    scans,
    update,
)
from sglang_bridge.protocol import LOAD_FORMAT


def without_draft(original: Hook, manager: Any, request: Any) -> Any:
    """Runs SGLang's handler with the draft worker hidden, so that it acts only on the target."""
    draft_worker, manager.draft_worker = manager.draft_worker, None
    try:
        return original(manager, request)
    finally:
        manager.draft_worker = draft_worker


def _to_target(original: Hook, manager: Any, request: Any) -> Any:
    """Updates only the target. The push counts as unfinished until a request flushes the cache."""
    reply = without_draft(original, manager, request)
    if reply.success:
        models.one(manager, "target").is_in_mid_push = not request.flush_cache
    return reply


def _from_tensor(original: Hook, manager: Any, request: Any) -> Any:
    """Handles a tensor update, which is either specroll's push or another client's."""
    if request.load_format == LOAD_FORMAT:
        return update.update_weights(original, manager, request)
    return _validated(original, manager, request)


def _validated(original: Hook, manager: Any, request: Any) -> Any:
    """Validates and loads another client's update, into the target unless it selects the draft."""
    if versions.installed().has_update_sessions and request.selector == "draft":
        return external_updates.ExternalUpdate(models.one(manager, "draft"), whole=True).run(
            original, manager, request
        )
    target = external_updates.ExternalUpdate(models.one(manager, "target"), whole=False)
    return target.run(partial(_to_target, original), manager, request)


def _from_disk(original: Hook, manager: Any, request: Any) -> Any:
    """Validates a checkpoint, and loads it into the target alone."""
    target = models.one(manager, "target")
    tensors = external_updates.validate_checkpoint(target, request)
    try:
        reply = _to_target(original, manager, request)
    except Exception:  # no dry run covered this load, and some weights may be written
        target.mark_dirty()
        raise
    if reply.success:
        target.record_rewritten(tensors)
    return reply


def _post_process(original: Hook, manager: Any, request: Any) -> Any:
    """Repacks only what another client's push has reached, since twice would ruin a draft."""
    if live_draft.current() is None:
        return original(manager, request)
    return without_draft(original, manager, request)


def _on_continue_generation(original: Hook, *args: Any, **kwargs: Any) -> Any:
    models.end_external_push()
    return original(*args, **kwargs)


def _route(handle: Hook, failure: Callable[..., Any]) -> Hook:
    """Makes a hook that runs `handle`, and turns its errors into replies of type `failure`.

    On an engine without an EAGLE3 draft, other clients' updates go straight to SGLang.
    """

    def hook(original: Hook, manager: Any, request: Any) -> Any:
        scans.on_write()
        is_specroll_push = handle is _from_tensor and request.load_format == LOAD_FORMAT
        if not is_specroll_push:
            original = partial(prefix_cache.watching, original)
            if live_draft.current() is None:
                return original(manager, request)
        try:
            return handle(original, manager, request)
        except ranks.Refusal as refusal:
            return failure(success=False, message=ranks.said_once(f"Push refused: {refusal}."))
        except Exception as error:  # whatever escapes a handler kills the engine
            return failure(success=False, message=f"Push failed: {ranks.describe(error)}.")

    return hook


HOOKS: dict[str, Hook] = {
    "managers.scheduler.Scheduler.continue_generation": _on_continue_generation,
    f"{MANAGER}.update_weights_from_tensor": _route(
        _from_tensor, io_struct.UpdateWeightsFromTensorReqOutput
    ),
    f"{MANAGER}.update_weights_from_distributed": _route(
        _validated, io_struct.UpdateWeightsFromDistributedReqOutput
    ),
    f"{MANAGER}.update_weights_from_disk": _route(
        _from_disk, io_struct.UpdateWeightFromDiskReqOutput
    ),
    f"{MANAGER}.update_weights_from_ipc": _route(
        _to_target, io_struct.UpdateWeightsFromIPCReqOutput
    ),
    f"{versions.installed().loading_module}._model_load_weights_direct": (
        external_updates.load_directly
    ),
}
if versions.installed().has_post_process_route:
    HOOKS[f"{MANAGER}.post_process_weights"] = _post_process
