"""Implements `specroll slime-run`, which merges specroll into a slime command."""
