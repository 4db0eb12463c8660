"""Runs blocking calls that may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_daemon_thread(function: Callable[[], T]) -> Future[T]:
    """Starts `function` in a new daemon thread, and returns a future for its result.

    A call that never returns then blocks neither a thread pool nor the interpreter's exit.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            # SystemExit would end the event loop, and StopIteration cannot pass through it.
            passes = isinstance(error, Exception) and not isinstance(error, StopIteration)
            outcome.set_exception(error if passes else RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return outcome
