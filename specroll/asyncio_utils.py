"""Runs coroutines from synchronous code, and other work in a thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


def worker_thread() -> ThreadPoolExecutor:
    """Returns an executor with one thread, which uses the caller's GPU."""
    thread = ThreadPoolExecutor(1)
    if torch.cuda.is_initialized():  # the current device is per thread, and NCCL sends from it
        thread.submit(torch.cuda.set_device, torch.cuda.current_device())
    return thread


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on a new event loop in another thread, and returns its result.

    Unlike `asyncio.run`, this also works where a loop is already running, as in a notebook.
    """
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    task = loop.create_task(coroutine)
    with worker_thread() as thread:
        try:
            return thread.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.submit(runner.close)


class Job(Generic[T]):
    """A coroutine on another thread's event loop."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, work: Callable[[], Coroutine[Any, Any, T]]
    ) -> None:
        self._loop = loop
        self._ended: Future[asyncio.Task[T]] = Future()

        def begin() -> None:
            self._task = loop.create_task(work())
            self._task.add_done_callback(self._ended.set_result)

        loop.call_soon_threadsafe(begin)

    def ends_within(self, seconds: float) -> bool:
        return bool(wait([self._ended], seconds).done)

    @property
    def was_cancelled(self) -> bool:
        return self._ended.result().cancelled()

    def result(self) -> T:
        return self._ended.result().result()

    def cancel(self) -> None:
        """Cancels the coroutine if it still runs, and waits until it has cleaned up."""
        if not self._ended.done():
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
        self._ended.result()


class EventLoopThread:
    """One event loop for a session's rollouts, so that users' async code can keep connections."""

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None
        self._is_closed = False

    def _run(self, runner: asyncio.Runner, device: int | None) -> None:
        if device is not None:
            torch.cuda.set_device(device)
        with runner:
            while not self._is_closed:
                with suppress(KeyboardInterrupt, SystemExit):  # the job that raised it passes it on
                    runner.get_loop().run_forever()

    def start(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Job[T]:
        if self._runner is None:
            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            self._loop = self._runner.get_loop()
            device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            self._thread = threading.Thread(
                target=self._run, args=[self._runner, device], daemon=True
            )
            self._thread.start()
        return Job(self._loop, work)

    def close(self) -> None:
        def stop() -> None:
            self._is_closed = True
            self._loop.stop()

        if self._runner and not self._is_closed:
            self._loop.call_soon_threadsafe(stop)
            self._thread.join()
