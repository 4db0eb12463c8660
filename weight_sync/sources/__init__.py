"""Reads a target's weights. All sources give whole tensors with Hugging Face names."""
