import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class TaskError(ValueError):
    """The prompts, tools or tokenizer cannot be used as given."""


class RolloutError(RuntimeError):
    """An episode could not be finished or trusted."""


class ConstraintError(RolloutError):
    """An engine did not sample under the grammar that it was sent."""


@contextmanager
def first_error_alone() -> Iterator[None]:
    """Callers expect our errors, and not the group that a `TaskGroup` puts them in."""
    try:
        yield
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


@contextmanager
def as_ordinary_errors() -> Iterator[None]:
    """For a user's code, whose exit would end the loop, and whose cancellation lose an episode."""
    try:
        yield
    except (SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():  # the rollout itself is being stopped
            raise
        raise RuntimeError(repr(error)) from error
