"""Pushes a target and a draft into engines, and verifies them from the engines' live tensors."""

from weight_sync.errors import SourceError, SyncError
from weight_sync.report import EngineReport, Verdict
from weight_sync.sync import WeightSync

__all__ = ["EngineReport", "SourceError", "SyncError", "Verdict", "WeightSync"]
