"""Runs specroll's commands in the test's process."""

from typer.testing import CliRunner

from specroll.cli import app


def run(*words, settings):
    """Returns what a command prints. It must succeed."""
    options = [word for setting in settings for word in ("--set", setting)]
    result = CliRunner().invoke(app, [*map(str, words), *options])
    assert result.exit_code == 0, result.output
    return result.stdout
