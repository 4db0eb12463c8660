"""Runs coroutines from synchronous code."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on a new event loop in another thread, and returns its result.

    Unlike `asyncio.run`, this also works where a loop is already running, as in a notebook.
    """
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    task = loop.create_task(coroutine)
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    with ThreadPoolExecutor(1) as thread:
        if device is not None:  # the current device is per thread, and NCCL sends from it
            thread.submit(torch.cuda.set_device, device)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.submit(runner.close)
