"""Makes engines hold a given target and draft, and proves it from their live tensors."""

from weight_sync.errors import SourceError, SyncError
from weight_sync.report import EngineReport, Verdict
from weight_sync.sync import WeightSync

__all__ = ["EngineReport", "SourceError", "SyncError", "Verdict", "WeightSync"]
