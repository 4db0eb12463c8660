"""Trains a draft: the optimizer step, online training and its saved state."""
