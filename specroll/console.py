"""Notes and progress bars, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

_console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    _console.print(text)


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields the function that advances the bar. Nothing is drawn unless on a terminal."""
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=_console, transient=True, disable=not _console.is_terminal
    ) as bars:
        yield partial(bars.advance, bars.add_task(description, total=total))


def silence_transformers() -> None:
    """Its own bars would be drawn into log files too."""
    from transformers.utils import logging

    logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
