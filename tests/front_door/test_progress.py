"""What a user reads in a log file, and in `--help`."""

import re

import pytest
import typer
from typer.testing import CliRunner

from specroll import console
from specroll.cli import app
from tests.support.leftovers import eventually


def test_long_work_reports_its_innermost_stage_off_a_terminal(tmp_path, capsys, monkeypatch):
    assert console._LINE_EVERY_S <= 30
    monkeypatch.setattr(console, "_LINE_EVERY_S", 0.02)
    (log := tmp_path / "progress.log").touch()
    with console.logging_to(log), console.stage("Training"):
        with console.progress("Distilling [a:b]", 8) as advance:
            advance(3)
            assert eventually(lambda: "... Distilling [a:b]: 3 of 8 (" in log.read_text())
        assert eventually(lambda: "... Training (" in log.read_text().splitlines()[-1])
    assert "... Distilling [a:b]: 3 of 8 (" in capsys.readouterr().err


def commands(command, words=()):
    yield words
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, (*words, word))


@pytest.mark.parametrize("words", list(commands(typer.main.get_command(app))), ids=" ".join)
def test_help_shows_no_python_types_and_loses_no_text(words):
    text = CliRunner().invoke(app, [*words, "--help"]).stdout
    assert "--help" in text
    assert re.findall(r"<(?:bool|str|path|int|list).*?>|\[\[|\w\.\.\.\n(?=  \w+  )", text) == []
    assert ("FILE@[a:b]" in text) == ("FILE@" in text)
    assert "FILE@[a:b]" in text or words != ("rollout",)
