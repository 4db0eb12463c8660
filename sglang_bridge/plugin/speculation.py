"""Finds this scheduler process's draft models, and keeps their buffers across an offload.

No worker class is named here. Every algorithm builds its drafts as model runners, and a draft
counts as having weights of its own unless it is seen to be a part of the target's checkpoint.
"""

import re
from typing import Any

import torch
from sglang.srt import runtime_context
from torch import Tensor

from sglang_bridge import versions
from sglang_bridge.hooks import MANAGER, Hook
from sglang_bridge.plugin import first_load
from sglang_bridge.protocol import DraftInfo, DraftWeights

runners: list[Any] = []
"""The model runners of all drafts."""
in_target: list[Any] = []
"""Those whose weights come with the target's checkpoint and its pushes, as MTP layers do."""
_info: DraftInfo | None = None
_stashed: list[tuple[Tensor, Tensor]] = []


def info() -> DraftInfo | None:
    """Returns how the engine was started to speculate, or None if it does not."""
    return _info


def amend(**changes: object) -> None:
    """Records what the engine does otherwise than SGLang's flags say."""
    global _info
    assert _info
    _info = _info.model_copy(update=changes)


def has_own_draft() -> bool:
    """Returns whether the engine has a draft that the target's pushes must not reach."""
    return len(runners) > len(in_target)


def _is_in_target(draft: Any, target: Any) -> bool:
    if type(draft.model) is type(target.model):  # a whole model, even if it began as the target
        return False
    if draft.model_config.model_path == target.model_config.model_path:
        return True
    if not re.search("MTP|NextN", type(draft.model).__name__):
        return False
    # MTP layers that were exported under other names would take the target's first layer.
    own = first_load.recorded_names(draft.model)
    targets = first_load.recorded_names(target.model)
    return own <= targets or targets <= own


def _weights() -> DraftWeights:
    if has_own_draft():
        return "own"
    return "in_target" if in_target else "none"


def _record_runner(original: Hook, runner: Any) -> None:
    original(runner)
    if runner.is_draft_worker:
        runners.append(runner)


def _record_speculation(original: Hook, scheduler: Any) -> None:
    """Records the drafts and the flags at start-up, before adaptive speculation changes those."""
    global _info
    original(scheduler)
    if scheduler.spec_algorithm.is_none():
        return
    target = scheduler.tp_worker.model_runner
    in_target.extend(runner for runner in runners if _is_in_target(runner, target))
    flags = scheduler.server_args
    if versions.installed().has_config_bags:
        flags = runtime_context.get_spec()
    steps = flags.speculative_num_steps or 1
    _info = DraftInfo(
        algorithm=scheduler.spec_algorithm.name,
        weights=_weights(),
        is_digested=len(runners) == 1,
        steps=steps,
        topk=flags.speculative_eagle_topk or 1,
        tokens=flags.speculative_num_draft_tokens or steps + 1,
        adapts=getattr(scheduler.draft_worker, "adaptive_controller", None) is not None,
        rule="rejection" if flags.speculative_use_rejection_sampling else "greedy",
    )


def _stash_buffers(original: Hook, manager: Any, request: Any) -> Any:
    """Copies the drafts' buffers to the host before an offload. SGLang saves only the target's."""
    if "weights" in (request.tags or ["weights"]) and "weights" not in manager.offload_tags:
        buffers = (buffer for runner in runners for buffer in runner.model.buffers())
        _stashed[:] = [(buffer, buffer.to("cpu", copy=True)) for buffer in buffers]
    return original(manager, request)


def _restore_buffers(original: Hook, manager: Any, request: Any) -> Any:
    reply = original(manager, request)
    with torch.inference_mode():
        while _stashed and "weights" not in manager.offload_tags:
            buffer, saved = _stashed.pop()
            buffer.copy_(saved)
    return reply


HOOKS: dict[str, Hook] = {
    "model_executor.model_runner.ModelRunner.load_model": _record_runner,
    "managers.scheduler.Scheduler.maybe_init_draft_worker": _record_speculation,
    f"{MANAGER}.release_memory_occupation": _stash_buffers,
    f"{MANAGER}.resume_memory_occupation": _restore_buffers,
}
