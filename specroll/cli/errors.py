"""Maps exceptions to the command line's messages and exit statuses."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from sglang_bridge.secrets import masked


def _print_crash(_kind: object, error: BaseException, _frames: object) -> None:
    sys.stderr.write(masked("".join(traceback.format_exception(error))))


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns specroll's errors into a message and an exit status, and treats SIGTERM as Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.excepthook = _print_crash
    if not sys.stderr.isatty():  # the hub client would draw its bars into a log file
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        from specroll import (
            ConfigError,
            DraftError,
            EngineError,
            HealthError,
            RolloutError,
            TaskError,
        )
        from weight_sync import SourceError

        try:
            yield
        except (ConfigError, TaskError, DraftError, SourceError) as error:
            print(masked(f"specroll: {error}"), file=sys.stderr)
            raise typer.Exit(2) from None
        except (EngineError, HealthError, RolloutError, OSError) as error:
            print(masked(f"specroll: {error}"), file=sys.stderr)
            raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print("specroll: interrupted.", file=sys.stderr)
        raise typer.Exit(130) from None
