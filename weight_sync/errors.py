"""The errors that a weight sync raises."""

from collections.abc import Sequence

from sglang_bridge.errors import EngineError
from weight_sync.report import EngineReport


class SourceError(ValueError):
    """The weights to push cannot be read."""


class SyncError(EngineError):
    """A sync left no engine in service, or stopped because the weights are not finite.

    `reports` has one for each engine if the engines are the cause, and is otherwise empty.
    """

    def __init__(self, message: str, reports: Sequence[EngineReport] = ()) -> None:
        super().__init__(message)
        self.reports = tuple(reports)
