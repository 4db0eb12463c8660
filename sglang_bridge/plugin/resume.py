"""Starts a request's grammar in mid-turn, so that a tool call which was aborted can go on."""

from typing import Any

from sglang_bridge.hooks import Hook
from sglang_bridge.protocol import RESUME_PARAMETER


def _advance_grammar(
    original: Hook, scheduler: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Feeds the last `RESUME_PARAMETER` input tokens to a request's grammar before it is queued."""
    # Taken out, because a retracted request passes through here again.
    parameters = request.sampling_params.custom_params
    count = parameters.pop(RESUME_PARAMETER, None) if isinstance(parameters, dict) else None
    if count and request.grammar is not None:
        try:
            for token in request.origin_input_ids[-count:]:
                request.grammar.accept_token(token)
        except Exception:  # whatever escapes kills the engine
            request.set_finish_with_abort(f"The grammar rejects the last {count} input tokens.")
    return original(scheduler, request, *args, **kwargs)


HOOKS: dict[str, Hook] = {"managers.scheduler.Scheduler._add_request_to_queue": _advance_grammar}
