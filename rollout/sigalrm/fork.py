"""Moves a call that asks for SIGALRM into a fork, where its thread is the main one."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ray import cloudpickle

from rollout.sigalrm import cores
from rollout.sigalrm.state import is_stateless

_Outcome = tuple[Any, BaseException | None]

_PR_SET_PDEATHSIG = 1
_POLL_S = 0.1

_thread = threading.local()
_prctl = ctypes.CDLL(None).prctl


class _Moved(BaseException):
    """Unwinds a call that a fork has finished."""


class MovableCall:
    """A call of a sync function. Set `is_abandoned` to have its fork killed, if it has one."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._to_parent: Connection | None = None
        self._outcome: _Outcome | None = None
        self.is_abandoned = False

    def __call__(self) -> Any:
        _thread.call = self
        outcome: _Outcome
        try:
            outcome = self._function(), None
        except BaseException as raised:
            outcome = None, raised
        if self._to_parent:
            _send_and_exit(self._to_parent, outcome)
        value, error = self._outcome or outcome  # the function may have caught `_Moved`
        if error:
            raise error
        return value

    def move(self) -> bool:
        """Returns True in a fork, and False if the call must stay. The parent raises `_Moved`."""
        if self._outcome:
            raise _Moved
        if not is_stateless(self._function, seen=set()):
            return False
        from_child, to_parent = Pipe(duplex=False)
        with ExitStack() as core:
            core.enter_context(cores.free)
            sys.stdout.flush()  # or the fork would print the same text again
            parent, child = os.getpid(), os.fork()
            if not child:
                core.pop_all()  # a thread that the fork lacks may hold the semaphore's lock
                self._to_parent = to_parent
                _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                if os.getppid() != parent:
                    os._exit(1)
                signal.set_wakeup_fd(-1)  # or the parent's event loop would get this one's signals
                return True
            to_parent.close()
            from_child.poll(cores.SLOW_S)
        with from_child:
            self._outcome = self._receive(from_child, child)
        raise _Moved

    def _receive(self, from_child: Connection, child: int) -> _Outcome:
        try:
            while not self.is_abandoned:
                if from_child.poll(_POLL_S):
                    outcome: _Outcome = from_child.recv()
                    return outcome
        except EOFError:
            pass
        finally:
            os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return None, RuntimeError(f"The process that ran it ended with status {status}.")


def _send_and_exit(to_parent: Connection, outcome: _Outcome) -> NoReturn:
    try:
        signal.alarm(0)
        with suppress(OSError):
            sys.stdout.flush()
        try:
            message = cloudpickle.dumps(outcome)
            cloudpickle.loads(message)  # an error may pickle, and yet fail to load
        except Exception as error:
            message = cloudpickle.dumps((None, RuntimeError(repr(outcome[1] or error))))
        to_parent.send_bytes(message)
    finally:
        os._exit(0)


def move_call() -> bool:
    """Does what `MovableCall.move` does, for the call that this thread runs, if any."""
    call: MovableCall | None = getattr(_thread, "call", None)
    return bool(call and call.move())
