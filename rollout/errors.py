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
