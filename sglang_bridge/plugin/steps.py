"""Counts verify steps, and keeps the counts meaningful under `--speculative-adaptive`."""

from collections import Counter
from typing import Any

from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import live_draft
from sglang_bridge.protocol import PIN_PARAMETER

_RESULTS = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"

_steps: Counter[int | None] = Counter()


def _pins(request: Any) -> bool:
    parameters = request.sampling_params.custom_params
    return isinstance(parameters, dict) and PIN_PARAMETER in parameters


def _forward(original: Hook, worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    controller, draft = worker.adaptive_controller, live_draft.current()
    if controller is None or draft is None or not any(map(_pins, batch.reqs)):
        return original(worker, batch, *args, **kwargs)
    controller._activate(draft.steps)
    worker.adaptive_controller = None
    try:
        return original(worker, batch, *args, **kwargs)
    finally:
        worker.adaptive_controller = controller


def _count(
    original: Hook, processor: Any, batch: Any, result: Any, *args: Any, **kwargs: Any
) -> Any:
    """A step without drafts stays out of a request's histogram, where it would look rejected."""
    if not result.speculative_num_draft_tokens:
        return original(processor, batch, result, *args, **kwargs)
    live = [request for request in batch.reqs if not (request.finished() or request.is_retracted)]
    is_idle, before = (
        result.speculative_num_draft_tokens == 1,
        [r.spec_num_correct_drafts for r in live],
    )
    for request in live if is_idle and live_draft.current() else ():
        # In advance, because SGLang counts the step and replies in one call.
        histogram = request.spec_correct_drafts_histogram
        histogram[:1] = [sum(histogram[:1]) - 1]
    outcome = original(processor, batch, result, *args, **kwargs)
    _steps.update(
        None if is_idle else request.spec_num_correct_drafts - accepted
        for request, accepted in zip(live, before, strict=True)
    )
    return outcome


def totals() -> tuple[list[int], int]:
    """Since the engine started: the histogram of accepted drafts, and the steps without any."""
    longest = max((accepted for accepted in _steps if accepted is not None), default=-1)
    return [_steps[accepted] for accepted in range(longest + 1)], _steps[None]


HOOKS: dict[str, Hook] = {
    "speculative.eagle_worker_v2.EAGLEWorkerV2.forward_batch_generation": _forward,
    f"{_RESULTS}.process_batch_result_decode": _count,
}
