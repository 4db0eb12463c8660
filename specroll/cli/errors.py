"""Maps exceptions to the command line's messages and exit statuses."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns specroll's errors into a message and an exit status, and treats SIGTERM as Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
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
            print(f"specroll: {error}", file=sys.stderr)
            raise typer.Exit(2) from None
        except (EngineError, HealthError, RolloutError, OSError) as error:
            print(f"specroll: {error}", file=sys.stderr)
            raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print("specroll: interrupted.", file=sys.stderr)
        raise typer.Exit(130) from None
