"""A program that was written against a release keeps working."""

import ast
import asyncio
import json
import re
from pathlib import Path

import pytest

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from specroll import load_config
from specroll.cli import QUICKSTART
from tests.released.surface import PACKAGES, public_names, surface

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
CHANGED_ON_PURPOSE = {
    # Unset, it is still slime's plain rollout, unless slime or miles would choose another.
    "slime config specroll.chain.rollout_function": "None",
}


def breaks(released, now):
    """What is gone or has changed, and what is new and must be given."""
    changed = [
        f"{key}: {now.get(key, 'gone')}, was {value}"
        for key, value in released.items()
        if key not in now or value not in (now[key], "required")
    ]
    owners = {key: re.sub(r"(\(\w+\)|\.\w+| --[\w-]+| argument \d+)$", "", key) for key in now}
    added = [key for key in now.keys() - released.keys() if owners[key] in released]
    return changed + [f"{key}: new, and required" for key in added if now[key] == "required"]


@pytest.mark.parametrize("file", sorted(HERE.glob("api-*.json")), ids=lambda file: file.stem)
def test_names_parameters_flags_settings_and_alarms_are_as_released(file):
    assert breaks(json.loads(file.read_text()) | CHANGED_ON_PURPOSE, surface()) == []


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ({"f(b)": "2"}, 1),
        ({"f(1)": "c"}, 1),
        ({"f(c)": "required"}, 1),
        ({"f(b)": "required"}, 1),
        ({"f(a)": "0", "f(c)": "None", "g": "name", "g(a)": "required"}, 0),
    ],
)
def test_only_what_would_break_a_caller_counts(change, count):
    released = {"f": "name", "f(a)": "required", "f(b)": "1", "f(1)": "b"}
    assert len(breaks(released, released | change)) == count
    assert len(breaks(released, {})) == 4


def test_the_quickstarts_model_is_still_a_name_that_transformers_takes():
    assert load_config(QUICKSTART).model == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_released_plugin_is_asked_in_its_words_and_named_as_incompatible(monkeypatch):
    async def released_plugin(client, query):
        assert query.model_dump() == {"ask": "handshake"}
        return {"version": 1, "sglang_version": "0.5.23", "failed_hooks": []}

    monkeypatch.setattr(EngineClient, "_ask", released_plugin)
    with pytest.raises(EngineError, match=r"protocol 1, .* Install this version of specroll"):
        asyncio.run(EngineClient("http://127.0.0.1:1").handshake())


def test_examples_and_the_manual_import_public_names_only():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    sources = [file.read_text() for file in ROOT.glob("examples/**/*.py")]
    sources += [
        line for page in pages for line in re.findall(r"(?m)^from \S+ import .*", page.read_text())
    ]
    imported = {
        f"{node.module}.{alias.name}"
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith((*PACKAGES, "sglang_bridge"))
        for alias in node.names
    }
    public = {f"{module}.{name}" for module, names in public_names().items() for name in names}
    assert "specroll.Session" in imported
    assert imported - public - set(public_names()) == set()
