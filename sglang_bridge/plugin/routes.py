"""Hooks SGLang's weight-update routes, so that each update reaches only the model it is for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers import io_struct

from sglang_bridge import versions
from sglang_bridge.hooks import MANAGER, Hook
from sglang_bridge.plugin import models, prefix_cache, ranks, scans, speculation, update
from sglang_bridge.plugin.external_updates import ExternalUpdate, load_directly, validate_checkpoint
from sglang_bridge.protocol import LOAD_FORMAT


class _LayersInTarget:
    """Stands in for a draft worker that has MTP layers beside a draft with weights of its own."""

    def weight_update_runners(self) -> list[tuple[str, Any]]:
        return [("draft", runner) for runner in speculation.in_target]


def without_own_draft(original: Hook, manager: Any, request: Any) -> Any:
    """Runs SGLang's handler so that it reaches only what is in the target's checkpoint."""
    draft_worker = manager.draft_worker
    if speculation.has_own_draft():
        manager.draft_worker = _LayersInTarget() if speculation.in_target else None
    try:
        return original(manager, request)
    finally:
        manager.draft_worker = draft_worker


def _to_target(original: Hook, manager: Any, request: Any) -> Any:
    """Updates only the target. The push counts as unfinished until a request flushes the cache."""
    reply = without_own_draft(original, manager, request)
    if reply.success:
        models.one(manager, "target").is_in_mid_push = not request.flush_cache
    return reply


def _validated(original: Hook, manager: Any, request: Any) -> Any:
    """Validates and loads another client's update, into the target unless it selects the draft."""
    if versions.installed().has_update_sessions and request.selector == "draft":
        return ExternalUpdate(models.one(manager, "draft")).run(original, manager, request)
    target = ExternalUpdate(models.one(manager, "target"))
    return target.run(partial(_to_target, original), manager, request)


def _from_disk(original: Hook, manager: Any, request: Any) -> Any:
    """Validates a checkpoint, and loads it into the target alone."""
    target = models.one(manager, "target")
    tensors = validate_checkpoint(target, request)
    try:
        reply = _to_target(original, manager, request)
    except Exception:  # no dry run covered this load, and some weights may be written
        target.mark_dirty()
        raise
    if reply.success:
        target.record_rewritten(tensors)
    return reply


def _from_platform(original: Hook, manager: Any, request: Any) -> Any:
    """Routes an update whose transport may write parameters itself, and so is not validated."""
    if request.selector == "draft":
        return original(manager, request)
    return _to_target(original, manager, request)


def _on_continue_generation(original: Hook, *args: Any, **kwargs: Any) -> Any:
    models.end_external_push()
    return original(*args, **kwargs)


def _route(handle: Hook, failure: Callable[..., Any], *, takes_pushes: bool = False) -> Hook:
    """Makes a hook that runs `handle`, and turns its errors into replies of type `failure`.

    Unless a draft has weights of its own, other clients' updates go straight to SGLang. The route
    that `takes_pushes` also carries specroll's.
    """

    def hook(original: Hook, manager: Any, request: Any) -> Any:
        scans.on_write()
        is_specroll_push = takes_pushes and request.load_format == LOAD_FORMAT
        watched = partial(prefix_cache.watching, original)
        if not (is_specroll_push or speculation.has_own_draft()):
            return watched(manager, request)
        try:
            if is_specroll_push:
                return update.update_weights(original, manager, request)
            return handle(watched, manager, request)
        except ranks.Refusal as refusal:
            return failure(success=False, message=ranks.said_once(f"Push refused: {refusal}."))
        except Exception as error:  # whatever escapes a handler kills the engine
            return failure(success=False, message=f"Push failed: {ranks.describe(error)}.")

    return hook


HOOKS: dict[str, Hook] = {
    "managers.scheduler.Scheduler.continue_generation": _on_continue_generation,
    f"{MANAGER}.update_weights_from_tensor": _route(
        _validated, io_struct.UpdateWeightsFromTensorReqOutput, takes_pushes=True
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
    f"{versions.installed().loading_module}._model_load_weights_direct": load_directly,
}
if versions.installed().has_post_process_route:  # repacking a draft twice would ruin it
    HOOKS[f"{MANAGER}.post_process_weights"] = without_own_draft
if versions.installed().has_platform_updates:
    HOOKS[f"{MANAGER}.plugin_weight_update"] = _route(
        _from_platform, io_struct.PluginWeightUpdateReqOutput
    )
