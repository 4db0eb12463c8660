"""Imitates SIGALRM for one thread, in which the handler's exception is raised."""

import ctypes
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

_RESOLUTION_S = 0.01


class ThreadTimer:
    """The calling thread's handler and interval timer. A C call ends before it is interrupted."""

    def __init__(self) -> None:
        self.handler: Any = signal.SIG_DFL
        self._thread = threading.get_ident()
        self._cpu_clock = time.pthread_getcpuclockid(self._thread)
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._seconds = self._interval = 0.0
        self._started = self._clocks()

    def _clocks(self) -> tuple[float, float]:
        own = time.clock_gettime(self._cpu_clock)
        return own, time.monotonic() - (time.process_time() - own)

    def _left(self) -> float:
        """Other threads' work does not count, or a right answer would time out behind the GIL."""
        spent = (now - then for now, then in zip(self._clocks(), self._started, strict=True))
        return max(0.0, self._seconds - max(spent))

    def set(self, seconds: float, interval: float = 0.0) -> tuple[float, float]:
        """Does what `signal.setitimer` does."""
        with self._lock:
            previous = self._left(), self._interval
            self._cancelled.set()
            self._cancelled = threading.Event()
            self._seconds, self._interval, self._started = seconds, interval, self._clocks()
        if seconds > 0:
            threading.Thread(target=self._watch, args=[self._cancelled], daemon=True).start()
        return previous

    def _watch(self, cancelled: threading.Event) -> None:
        with suppress(OSError):  # the thread has ended, and its clock with it
            while not cancelled.wait(max(self._left(), _RESOLUTION_S)):
                if self._left():
                    continue
                self._ring(cancelled)
                with self._lock:
                    if cancelled.is_set() or not self._interval:
                        return
                    self._seconds, self._started = self._interval, self._clocks()

    def _ring(self, cancelled: threading.Event) -> None:
        try:
            if callable(self.handler):
                self.handler(signal.SIGALRM, sys._current_frames().get(self._thread))
        except BaseException as error:
            # Python takes only a class here, so it gets one that makes this very exception.
            maker = type("Alarm", (type(error),), {"__new__": lambda _, raised=error: raised})
            with self._lock:
                if not cancelled.is_set():
                    target = ctypes.c_ulong(self._thread)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(target, ctypes.py_object(maker))
