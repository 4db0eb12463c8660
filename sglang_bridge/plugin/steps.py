"""Counts verify steps, and sets their draft length under `--speculative-adaptive`."""

import json
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from sglang_bridge.adaptive_steps import CONFIG_KEY, AdaptiveStepPolicy
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import prefix_cache, ranks, speculation
from sglang_bridge.protocol import PIN_PARAMETER, DecodeStats
from sglang_bridge.stopwatch import Stopwatch

_RESULTS = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"


@dataclass
class _Choice:
    """A decode step whose number of draft steps the policy chose."""

    batch_size: int
    steps: int
    is_timed: bool
    upkeep_s: Callable[[], float] = float
    """Returns how long the step took to fill the draft's cache, if that was timed."""


_steps: Counter[int | None] = Counter()
"""Verify steps by their number of accepted draft tokens. None counts steps that drafted nothing."""
_step_policy: AdaptiveStepPolicy | None = None
_chosen: deque[_Choice | None] = deque()
"""The steps whose results are to come. None stands for one that a probe has pinned."""
_last_result_at = 0.0


def is_pinned(request: Any) -> bool:
    """Returns whether a request is a probe's, which must get the most draft steps."""
    parameters = request.sampling_params.custom_params
    return isinstance(parameters, dict) and PIN_PARAMETER in parameters


@cache
def _make_step_policy(worker: Any, overlaps: bool) -> None:
    """Creates the step policy, once, if the engine's adaptive config has `CONFIG_KEY`."""
    global _step_policy
    file = worker.server_args.speculative_adaptive_config
    if file and json.loads(Path(file).read_bytes()).get(CONFIG_KEY):
        candidates = worker.adaptive_controller.candidate_steps
        _step_policy = AdaptiveStepPolicy(
            candidates, agree=lambda timings: ranks.gather(timings)[0], overlaps=overlaps
        )


def _step_count(batch: Any, most: int) -> int | None:
    """Returns the number of draft steps for this batch, or None to leave the choice to SGLang."""
    has_probe = any(map(is_pinned, batch.reqs))
    if _step_policy is None or not batch.forward_mode.is_decode():
        return most if has_probe else None
    if has_probe:
        _chosen.append(None)
        return most
    steps, is_timed = _step_policy.choose(len(batch.reqs))
    _chosen.append(_Choice(len(batch.reqs), steps, is_timed))
    return steps


def _forward(original: Hook, worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a batch with the chosen step count, and keeps SGLang's controller from changing it."""
    controller, draft = worker.adaptive_controller, speculation.info()
    if controller is None or draft is None or draft.weights != "own":
        return original(worker, batch, *args, **kwargs)
    # Only the overlap scheduler passes this. SGLang can turn that off, whatever the flags say.
    _make_step_policy(worker, kwargs.get("on_publish") is not None)
    steps = _step_count(batch, draft.steps)
    if steps is None:
        return original(worker, batch, *args, **kwargs)
    controller._activate(steps)
    worker.adaptive_controller = None
    try:
        return original(worker, batch, *args, **kwargs)
    finally:
        worker.adaptive_controller = controller


def _seconds_since_last_result() -> float:
    """Returns the time since the previous batch result, and restarts the clock.

    This measures a step whether or not the scheduler overlaps with the GPU.
    """
    global _last_result_at
    before, _last_result_at = _last_result_at, time.perf_counter()
    return _last_result_at - before


def _time_draft_extend(original: Hook, worker: Any, *args: Any, **kwargs: Any) -> Any:
    """Times the draft's upkeep in a trial's step without drafts, which a plain engine is spared."""
    chosen = _chosen[-1] if _chosen else None
    if not (chosen and chosen.is_timed and chosen.steps == 0):
        return original(worker, *args, **kwargs)
    with Stopwatch(worker.device) as stopwatch:
        chosen.upkeep_s = stopwatch.seconds
        return original(worker, *args, **kwargs)


def _after_prefill(original: Hook, *args: Any, **kwargs: Any) -> Any:
    prefix_cache.on_prefill()
    outcome = original(*args, **kwargs)
    _seconds_since_last_result()
    return outcome


def _count_decode_step(
    original: Hook, processor: Any, batch: Any, result: Any, *args: Any, **kwargs: Any
) -> Any:
    """Counts a decode step's accepted draft tokens, for the handshake and the step policy.

    A step that drafted nothing stays out of a request's histogram, where it would look rejected.
    """
    if not result.speculative_num_draft_tokens:
        return original(processor, batch, result, *args, **kwargs)
    live = [request for request in batch.reqs if not (request.finished() or request.is_retracted)]
    steps = result.speculative_num_draft_tokens - 1
    before = [request.spec_num_correct_drafts for request in live]
    if not steps and speculation.has_own_draft():
        for request in live:  # in advance, because SGLang counts the step and replies in one call
            histogram = request.spec_correct_drafts_histogram
            histogram[:1] = [sum(histogram[:1]) - 1]
    outcome = original(processor, batch, result, *args, **kwargs)
    accepted = [r.spec_num_correct_drafts - had for r, had in zip(live, before, strict=True)]
    _steps.update(count if steps else None for count in accepted)
    seconds = _seconds_since_last_result()
    chosen = _chosen.popleft() if _chosen else None
    if _step_policy and chosen:
        _step_policy.record(
            chosen.batch_size,
            steps,
            accepted,
            seconds,
            is_timed=chosen.is_timed,
            upkeep_s=chosen.upkeep_s(),
        )
    return outcome


def _skip_if_policy_is_active(original: Hook, *args: Any, **kwargs: Any) -> None:
    if _step_policy is None:
        original(*args, **kwargs)


def totals() -> tuple[list[int], int]:
    """Returns the engine's cumulative accept histogram, and its count of steps without drafts.

    It is a collective, because each rank of DP attention runs other requests.
    """
    steps = sum(ranks.gather(_steps if ranks.leads_requests() else Counter()), Counter())
    longest = max((accepted for accepted in steps if accepted is not None), default=-1)
    return [steps[accepted] for accepted in range(longest + 1)], steps[None]


def on_new_draft() -> None:
    """Tells the step policy, if there is one, that the draft's weights have changed."""
    if _step_policy:
        _step_policy.on_new_draft()


def decode_stats() -> DecodeStats | None:
    """Returns the step policy's estimates, or None if the engine has no step policy."""
    return _step_policy.decode_stats() if _step_policy else None


HOOKS: dict[str, Hook] = {
    "speculative.eagle_worker_v2.EAGLEWorkerV2.forward_batch_generation": _forward,
    "speculative.eagle_worker_v2.EAGLEWorkerV2.on_verify_complete_cpu": _skip_if_policy_is_active,
    "speculative.eagle_worker_v2.EagleDraftWorker._draft_extend_for_decode": _time_draft_extend,
    f"{_RESULTS}.process_batch_result_prefill": _after_prefill,
    f"{_RESULTS}.process_batch_result_decode": _count_decode_step,
}
