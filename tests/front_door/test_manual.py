import re
import shlex
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from typer.testing import CliRunner

from specroll import Session, grpo
from specroll.cli import app
from tests.support.runs import read_lines

ROOT = Path(__file__).parents[2]
PACKAGES = ("specroll", "specroll.slime", "rollout", "weight_sync", "draft")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_tutorial_runs_as_written(engine, tmp_path, monkeypatch):
    """With a tiny model in place of the hub's, on an engine that is running already."""
    page = (ROOT / "docs" / "tutorial.md").read_text()
    for name, text in re.findall(r"(?s)<!-- file: (\S+) -->\n+```\w*\n(.*?)```", page):
        (tmp_path / name).write_text(text)
    script = "".join(re.findall(r"(?s)<!-- run -->\n+```sh\n(.*?)```", page))
    tiny = ["--set", f"model={engine.tiny.model}", "--set", "draft.vocab_size=96"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(grpo, "Session", partial(Session, engines=[engine.url]))
    for line in script.splitlines():
        program, *words = shlex.split(line, comments=True)
        result = CliRunner().invoke(app, words + tiny)
        assert (program, result.exit_code) == ("specroll", 0), result.output

    rows = read_lines("runs/add/metrics.jsonl")
    assert [(row["sync/verified_engines"], row["tools/valid_call_rate"]) for row in rows] == [
        (1, 1)
    ] * 2
    assert Path("runs/add/report.html").is_file()
    assert Path("runs/add/checkpoints/000002/policy/model.safetensors").is_file()


@pytest.mark.parametrize("package", PACKAGES)
def test_the_api_reference_has_every_public_name(package):
    page = (ROOT / "docs" / "api.md").read_text()
    names = import_module(package).__all__
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", page)] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", page.read_text())
    ]
    assert len(links) > len(PAGES)
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), (page.name, link)
        assert not anchor or anchor in anchors(target), (page.name, link)
