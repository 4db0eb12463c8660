"""Looks at the processes of an engine."""

from contextlib import suppress

import psutil


def stopped_process(pid: int) -> str | None:
    """Describes a process at or under `pid` that a signal has stopped, if there is one."""
    with suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    return f"a signal has stopped its process {process.pid}"
    return None
