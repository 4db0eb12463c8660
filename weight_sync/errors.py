from collections.abc import Sequence

from sglang_bridge.errors import EngineError
from weight_sync.report import EngineReport


class SourceError(ValueError):
    """The weights to push cannot be read."""


class SyncError(EngineError):
    """No engine holds what it should. `reports` says why, if the engines are the cause."""

    def __init__(self, message: str, reports: Sequence[EngineReport] = ()) -> None:
        super().__init__(message)
        self.reports = tuple(reports)
