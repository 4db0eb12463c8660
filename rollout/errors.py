"""The errors that rollouts raise, and context managers that convert other exceptions."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from sglang_bridge.secrets import masked


class TaskError(ValueError):
    """The prompts, tools or tokenizer cannot be used as given."""


class RolloutError(RuntimeError):
    """An episode could not be finished, scored or verified."""


class ConstraintError(RolloutError):
    """An engine did not sample under the grammar that it was sent."""


class RewardError(RolloutError):
    """A reward function raised, hung or returned no finite number."""


def shown(value: object) -> str:
    """Quotes a value for an error. It is masked first, since half a key is not recognized."""
    return masked(repr(value), 200)


@contextmanager
def first_error_alone() -> Iterator[None]:
    """Raises the first exception of an `ExceptionGroup` in place of the group.

    Callers catch errors such as `RolloutError`, and not the group that a `TaskGroup` wraps them in.
    """
    try:
        yield
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


@contextmanager
def as_ordinary_errors() -> Iterator[None]:
    """Converts a `BaseException` from a user's code, such as an exit, into `RuntimeError`.

    Otherwise an exit would end the event loop, and a cancellation would lose the episode.
    """
    try:
        yield
    except (Exception, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        task = asyncio.current_task()
        if task and task.cancelling():  # the rollout itself is being stopped
            raise
        raise RuntimeError(repr(error)) from error
