"""The `specroll` command."""

from specroll.cli.commands import QUICKSTART, app, main

__all__ = ["QUICKSTART", "app", "main"]
