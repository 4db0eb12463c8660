"""Calls a user's tools, rewards and environments, which may be sync or async, and may hang."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollout.errors import as_ordinary_errors
from rollout.sigalrm.fork import MovableCall
from rollout.sigalrm.signals import allow_in_threads
from rollout.slots import held_slot
from sglang_bridge.secrets import masked
from sglang_bridge.threads import in_daemon_thread

_PACKAGES = Path(__file__).parents[1]
_CALLERS = (
    f"{_PACKAGES}/sglang_bridge/",
    f"{_PACKAGES}/rollout/",
    f"{Path(futures.__file__).parent}/",
)


async def call_user(function: Callable[[], Any], *, is_async: bool = False) -> Any:
    """Returns what `function` gives. A sync one gets a thread, which a cancellation abandons."""
    allow_in_threads()
    slot = held_slot()
    with as_ordinary_errors():
        if is_async or inspect.iscoroutinefunction(function):
            return await function()
        call = MovableCall(function)
        outcome = in_daemon_thread(call)
        if slot:
            slot.thread = outcome
        try:
            with suppress(Exception):  # asyncio would drop the traceback of a `TimeoutError`
                await asyncio.wrap_future(outcome)
        finally:
            call.is_abandoned = True
        value = outcome.result()
        return await value if inspect.isawaitable(value) else value


def described(error: BaseException) -> str:
    """Returns an error with the line of the user's function that it came through.

    The traceback itself does not survive the way back from a Ray worker.
    """
    frames = traceback.extract_tb(error.__traceback__)
    own = next((frame for frame in frames if not frame.filename.startswith(_CALLERS)), None)
    return masked(repr(error), 500) + (f" at {Path(own.filename).name}:{own.lineno}" if own else "")
