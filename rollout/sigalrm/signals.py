"""Lets users' code limit its own time with SIGALRM, which Python allows only on the main thread.

Only a real signal ends a C call, such as a huge power, and only another process has a main thread
to spare. But what a function changes there is lost here. So math-verify's pure steps go to
`math_workers`, a function without state goes on in a `fork`, and all else gets a `thread_timer`.
"""

import _signal  # type: ignore[import-not-found]
import signal
import sys
import threading
import time
from typing import Any

from rollout.sigalrm import fork, math_workers
from rollout.sigalrm.thread_timer import ThreadTimer

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_real_alarm, _real_setitimer, _real_sleep = signal.alarm, signal.setitimer, time.sleep
_thread = threading.local()

_NAP_S = 0.05


def _own_timer() -> ThreadTimer | None:
    if threading.current_thread() is threading.main_thread():  # which any thread is after a fork
        return None
    return getattr(_thread, "timer", None)


def _alarm(seconds: int, /) -> int:
    if timer := _own_timer():
        return round(timer.set(seconds)[0])
    return _real_alarm(seconds)


def _setitimer(which: int, seconds: float, interval: float = 0.0, /) -> tuple[float, float]:
    if which == signal.ITIMER_REAL and (timer := _own_timer()):
        return timer.set(seconds, interval)
    return _real_setitimer(which, seconds, interval)


def _sleep(seconds: float, /) -> None:
    """Sleeps in naps on a thread with a timer, which can interrupt it only between them."""
    if _own_timer():
        end = time.monotonic() + seconds
        while seconds > _NAP_S:
            _real_sleep(_NAP_S)
            seconds = max(0.0, end - time.monotonic())
    _real_sleep(seconds)


def _getsignal(number: int, /) -> Any:
    if number == signal.SIGALRM and (timer := _own_timer()):
        return timer.handler
    return _get_handler(number)


def _redirect(namespace: dict[str, Any]) -> None:
    """Replaces the real timers. One that was imported by name would kill the process."""
    for name, value in list(namespace.items()):
        if value is _real_alarm:
            namespace[name] = _alarm
        elif value is _real_setitimer:
            namespace[name] = _setitimer


def _signal_from_any_thread(number: int, handler: Any, /) -> Any:
    if number != signal.SIGALRM or threading.current_thread() is threading.main_thread():
        return _set_handler(number, handler)
    math_workers.take_over()
    if fork.move_call():
        return _set_handler(number, handler)
    if time.sleep is _real_sleep:
        vars(time)["sleep"] = _sleep
    _redirect(sys._getframe(2).f_globals)
    _thread.timer = timer = _own_timer() or ThreadTimer()
    previous, timer.handler = timer.handler, handler
    return previous


def allow_in_threads() -> None:
    """Makes SIGALRM work on every thread of this process. The main thread's is unchanged."""
    if _signal.signal is not _signal_from_any_thread:
        _redirect(vars(signal))
        # `signal` looks these up on each call, so `from signal import signal` reaches them too.
        _signal.getsignal, _signal.signal = _getsignal, _signal_from_any_thread
    math_workers.take_over()
