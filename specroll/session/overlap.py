"""Runs the trainer's work during a rollout, while its hardware would otherwise be idle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event

from specroll.asyncio_utils import worker_thread


@contextmanager
def meanwhile(work: Callable[[], object], stop: Event) -> Iterator[Callable[[], None]]:
    """Runs `work` in another thread during the block. It must return soon after `stop` is set.

    Yields a function that ends the work early, waits for it, and raises its error.
    """
    stop.clear()
    with worker_thread() as thread:
        running = thread.submit(work)

        def finish() -> None:
            stop.set()
            running.result()

        try:
            yield finish
        finally:
            stop.set()
        finish()
