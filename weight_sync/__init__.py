"""Makes engines hold a given target and draft, and proves it from their live tensors."""

from weight_sync.sources import SourceError
from weight_sync.sync import WeightSync
from weight_sync.verdict import EngineReport, SyncError, Verdict

__all__ = ["EngineReport", "SourceError", "SyncError", "Verdict", "WeightSync"]
