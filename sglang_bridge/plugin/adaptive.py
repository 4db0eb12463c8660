"""Keeps accept counts meaningful while `--speculative-adaptive` changes the step count."""

from typing import Any

from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import live_draft
from sglang_bridge.protocol import PIN_PARAMETER

_RESULTS = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"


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
    """A step without drafts stays out of the histogram, where it would look like a dead draft."""
    if live_draft.current() and result.speculative_num_draft_tokens == 1:
        for request in batch.reqs:
            if not (request.finished() or request.is_retracted):
                # In advance, because SGLang counts the step and replies in one call.
                histogram = request.spec_correct_drafts_histogram
                histogram[:1] = [sum(histogram[:1]) - 1]
    return original(processor, batch, result, *args, **kwargs)


HOOKS: dict[str, Hook] = {
    "speculative.eagle_worker_v2.EAGLEWorkerV2.forward_batch_generation": _forward,
    f"{_RESULTS}.process_batch_result_decode": _count,
}
