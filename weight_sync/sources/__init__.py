"""Reads a target's weights. All sources give whole tensors with Hugging Face names."""

from weight_sync.sources.opening import Target, open_source

__all__ = ["Target", "open_source"]
