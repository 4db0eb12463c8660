"""Runs math-verify's timed steps in worker processes, for callers off the main thread.

The steps are pure, so the reward around them keeps its thread and all of its state.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import Pipe
from typing import Any

from rollout.sigalrm import cores, math_worker

_USERS_OF_TIMEOUT = ("math_verify.parser", "math_verify.grader", "math_verify.metric")


class WorkerFailure(BaseException):
    """Not an `Exception`, which math-verify and many rewards would score as a wrong answer."""


class _Worker:
    """A process that exits when its connection closes, or when a step outlasts its alarm."""

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", math_worker.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self.connection.recv_bytes()  # it has imported math-verify

    def close(self) -> None:
        self.connection.close()
        self.process.kill()
        self.process.wait()


_idle: list[_Worker] = []


def _take_worker() -> _Worker:
    with suppress(IndexError):  # none is idle
        while True:
            worker = _idle.pop()
            if worker.process.poll() is None:
                return worker
    return _Worker()


def _ask(request: bytes) -> bytes | None:
    """Returns a worker's reply, or None if the step has ended the worker."""
    with ExitStack() as core:
        core.enter_context(cores.free)
        worker = _take_worker()
        try:
            worker.connection.send_bytes(request)
            if not worker.connection.poll(cores.SLOW_S):
                core.close()
            reply = worker.connection.recv_bytes()
        except (EOFError, OSError):
            worker.close()
            return None
        if len(_idle) < cores.COUNT:
            _idle.append(worker)
        else:
            worker.close()
        return reply


def _run(seconds: int | None, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    utils = sys.modules["math_verify.utils"]
    if not seconds or seconds < 0 or threading.current_thread() is threading.main_thread():
        return utils.timeout(seconds)(step)(*args, **kwargs)
    try:
        reply = _ask(math_worker.dumps((seconds, partial(step, *args, **kwargs))))
        outcome = pickle.loads(reply) if reply else (None, utils.TimeoutException("Timed out"))
        if isinstance(outcome, str):  # the worker could not read the step, or send its result
            raise pickle.PickleError(outcome)
    except Exception as failure:
        raise WorkerFailure(f"math-verify cannot run in a worker process: {failure!r}") from failure
    value, error = outcome
    if error:
        raise error
    return value


def _timeout(timeout_seconds: int | None = 10) -> Callable[..., Any]:
    """Takes the place of the decorator `math_verify.utils.timeout`."""
    return partial(partial, _run, timeout_seconds)


def take_over() -> None:
    """Sends math-verify's later steps to the workers, if it has been imported."""
    for name in _USERS_OF_TIMEOUT:
        module = sys.modules.get(name)
        if hasattr(module, "timeout"):
            vars(module)["timeout"] = _timeout
