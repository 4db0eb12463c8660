"""Offline work on drafts, shared by the command line, `specroll bench` and slime."""
