"""What specroll makes of an SGLang, with no engine."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from sglang_bridge import versions
from sglang_bridge.engine_status import ServerInfo, server_info
from tests.support.hook_check import misfit

pytestmark = pytest.mark.contract


def test_every_hook_and_trait_fits_the_installed_sglang():
    command = [sys.executable, "-m", "tests.support.hook_check"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, "hooks, 0 faults" in done.stdout) == (0, True), done


def load(model, tensors, strict=False):
    """Stands for a function of SGLang."""


@pytest.mark.parametrize(
    ("name", "hook", "call", "fault"),
    [
        ("load", lambda original, *args, **kwargs: 0, "load(a, tensors=b)", None),
        ("load", lambda original, module, weights: 0, "load(a, b)", None),
        ("load", lambda original, module, weights: 0, "load(a, tensors=b)", "['tensors']"),
        ("load", lambda original, module, weights: 0, "x.load(a, b, True)", "with 3 arguments"),
        ("load", lambda original, module, weights: 0, "", "with 3 arguments"),
        ("moved", print, "", "does not exist"),
    ],
)
def test_the_check_names_a_hook_that_does_not_fit(name, hook, call, fault):
    found = misfit(f"{__name__}.{name}", hook, [call])
    assert fault in found if fault else found is None


def test_a_fork_has_the_traits_of_its_source_under_an_earlier_number(tmp_path, monkeypatch):
    updater = tmp_path / "srt/managers/scheduler_components/weight_updater.py"
    updater.parent.mkdir(parents=True)
    updater.write_text("def begin_weight_update(self):\n    self._weight_update_in_progress = 1")
    monkeypatch.setattr(versions, "installed_package", lambda: tmp_path)
    monkeypatch.setattr(versions, "version", lambda name: "0.5.17.dev31+g1a2b3c4")
    stock = versions.traits_where(lambda mark: mark.is_due(Version("0.5.16")))
    added = set(versions.installed.__wrapped__()) - set(stock)
    assert added == {("has_update_sessions", True), ("flags_open_sessions", True)}


def test_the_traits_that_an_engine_lists_overrule_its_version():
    fields = {"url": "http://127.0.0.1:1", "version": "0.5.16", "max_req_input_len": 9}
    assert not ServerInfo(**fields).traits.parser_bars_calls
    listed = {versions.INFO_KEY: {"parser_bars_calls": True}}
    assert ServerInfo(**fields, **listed).traits.parser_bars_calls


@pytest.mark.essential
def test_an_engine_lists_its_traits(engine):
    listed = asyncio.run(server_info(engine.client)).specroll_traits
    assert listed == versions.installed().model_dump()
