"""Starts engines as processes or Ray actors, and cleans up after them."""
