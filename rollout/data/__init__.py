"""Reads prompts from files, rows and columns."""
