"""Prints messages and progress to standard error and to a run's log file."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

_LINE_EVERY_S = 20.0

_console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


@dataclass(eq=False)
class _Stage:
    """A named piece of work in progress. Its string form is its progress line."""

    description: str
    total: int | None
    done: int = 0
    has_bar: bool = False
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        count = f": {self.done} of {self.total}" if self.total else ""
        return f"... {self.description}{count} ({time.monotonic() - self.started:.0f} s)"


_stages: list[_Stage] = []
_log_files: list[Path] = []


def _log(text: str) -> None:
    for file in list(_log_files):
        # A full disk is left for more important writes, such as metrics, to report.
        with suppress(OSError), file.open("a", encoding="utf-8", errors="replace") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=log)


def note(text: str) -> None:
    """Prints a message for the user, and appends it to any open log file."""
    _console.print(text)
    _log(text)


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    """Also appends messages and progress lines to `file`, within this block."""
    _log_files.append(file)
    try:
        yield
    finally:
        _log_files.remove(file)


def _print_progress_until(finished: threading.Event) -> None:
    while not finished.wait(_LINE_EVERY_S):
        for innermost in _stages[-1:]:
            show = _log if innermost.has_bar else note
            show(str(innermost))


@contextmanager
def stage(description: str, total: int | None = None) -> Iterator[_Stage]:
    """Names the work in this block. The innermost stage gets a progress line every 20 seconds."""
    current, finished = _Stage(description, total), threading.Event()
    if not _stages:
        threading.Thread(target=_print_progress_until, args=[finished], daemon=True).start()
    _stages.append(current)
    try:
        yield current
    finally:
        _stages.remove(current)
        finished.set()


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Opens a `stage` with a bar on a terminal, and yields the function that advances it."""
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=_console, transient=True, disable=not _console.is_terminal)
    with stage(description, total) as current, bars:
        current.has_bar = _console.is_terminal
        bar = bars.add_task(description, total=total)

        def advance(count: int = 1) -> None:
            current.done += count
            bars.advance(bar, count)

        yield advance


def silence_notes() -> None:
    """Turns off messages and progress, on a rank that would only repeat the first one's."""
    _console.quiet = True


def silence_transformers() -> None:
    """Turns off the progress bars of transformers, which it would draw into log files too."""
    from transformers.utils import logging

    logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
