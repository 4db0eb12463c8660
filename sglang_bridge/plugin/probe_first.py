"""Puts a probe at the head of the queue, or it would wait for every rollout before it."""

from typing import Any

from sglang_bridge.hooks import Hook
from sglang_bridge.protocol import PIN_PARAMETER


def _jump_queue(original: Hook, scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(scheduler, request, *args, **kwargs)
    parameters, queue = request.sampling_params.custom_params, scheduler.waiting_queue
    if isinstance(parameters, dict) and PIN_PARAMETER in parameters and queue[-1:] == [request]:
        order = [request, *list(queue)[:-1]]
        if isinstance(queue, list):
            queue[:] = order
        else:  # SGLang 1.0 has its own kind of list
            queue.reorder(order)
    return result


HOOKS: dict[str, Hook] = {"managers.scheduler.Scheduler._add_request_to_queue": _jump_queue}
