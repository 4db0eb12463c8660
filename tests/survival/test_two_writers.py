"""Two writers never destroy each other's output, and one that was killed blocks nobody."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from specroll import ConfigError
from specroll.cli.rollout import _Output
from specroll.config.settings import config_for
from specroll.storage.run_dir import RunFolder, claimed
from specroll_core import atomic
from specroll_core.atomic import atomic_file, atomic_folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("second", ["a", "b"])
def test_files_that_are_written_at_once_are_whole(tmp_path, second):
    with atomic_file(tmp_path / "a") as outer:
        outer.write_text("first")
        with atomic_file(tmp_path / second) as inner:
            inner.write_text("second")
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {second: "second"} | {"a": "first"}


@pytest.mark.parametrize("second", ["a", "b"])
def test_folders_that_are_written_at_once_are_whole(tmp_path, second):
    with atomic_folder(tmp_path / "a") as outer:
        (outer / "first").touch()
        with atomic_folder(tmp_path / second) as inner:
            (inner / "second").touch()
    found = {path.name: names(path) for path in tmp_path.iterdir()}
    assert found == {second: ["second"]} | {"a": ["first"]}


def test_what_a_killed_writer_left_is_removed(tmp_path):
    script = f"""
import os, pathlib, runpy
with runpy.run_path({atomic.__file__!r})["atomic_folder"](pathlib.Path("a")) as partial:
    (partial / "weights").touch()
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert any(tmp_path.rglob("weights"))
    with atomic_file(tmp_path / "b") as partial:
        partial.touch()
    assert names(tmp_path) == ["b"]


def test_a_second_rollout_is_refused_before_the_first_has_written(tmp_path):
    with closing(_Output(out := tmp_path / "out.jsonl")):
        with pytest.raises(ConfigError, match="Another command is writing"):
            _Output(out)
        assert out.exists()
    with closing(_Output(Path("/dev/null"))), closing(_Output(Path("/dev/null"))):
        _Output(out).close()


def test_a_claimed_folder_is_refused_until_its_command_ends(tmp_path):
    (tmp_path / ".claimed").touch()  # as a killed command leaves it
    with claimed(tmp_path):
        with pytest.raises(ConfigError, match="Another command is writing"), claimed(tmp_path):
            pass
        with pytest.raises(ConfigError, match="in use"):
            RunFolder(tmp_path, config_for("m", []))
    assert not names(tmp_path)
