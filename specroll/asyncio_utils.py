"""Runs coroutines from synchronous code, and other work in a thread."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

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
