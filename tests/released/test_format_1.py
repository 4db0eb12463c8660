"""A run folder that release 0.1 wrote opens whole, and resumes."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

from draft import Draft, OnlineDraft
from draft.capture.hf import HuggingFaceTarget
from specroll import Session, grpo, load_config
from specroll.cli import app
from specroll.storage import checkpoints
from specroll.trainer.dataset import read_episodes
from tests.support.runs import read_lines, wandb_history
from tests.support.tiny import Tiny

STORED = Path(__file__).parent / "format-1"
WRITTEN_IN = "/tmp/format-1"


@pytest.fixture
def run(tmp_path):
    """A copy of the run, whose config names the files in their new place."""
    home = shutil.copytree(STORED, tmp_path / "format-1")
    shutil.copytree(home / "run" / "checkpoints" / "000002" / "policy", home / "model")
    config = home / "run" / "config.yaml"
    config.write_text(config.read_text().replace(WRITTEN_IN, str(home)))
    return home / "run"


def test_its_config_draft_optimizer_episodes_and_report_open(run):
    model = Path(load_config(run / "config.yaml").model)
    last = read_lines(run / "metrics.jsonl")[-1]
    for folder in (run / "draft", run / "checkpoints" / "000002" / "draft"):
        draft = Draft.load(folder, model)
        assert draft.version == last["sync/draft_version"]
        assert draft.weights["fc.weight"].equal(
            load_file(folder / "model.safetensors")["fc.weight"]
        )
        assert OnlineDraft(draft, HuggingFaceTarget(Tiny(model, None).load())).resume(folder)
    episodes = read_episodes(run, model, 333)
    assert [episode.masks.allow_everything for episode in episodes] == [False] * 4
    assert CliRunner().invoke(app, ["report", str(run)]).exit_code == 0
    assert "What is" in (run / "report.html").read_text()


def test_a_later_config_and_checkpoint_open_with_all_their_values(run):
    shutil.copytree(STORED.with_name("format-1-later"), run, dirs_exist_ok=True)
    shutil.copytree(run / "draft", run.parent / "draft")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(f"{WRITTEN_IN}-later", str(run.parent)))

    result = CliRunner().invoke(app, ["train", "--resume", "--out", str(run), "--dry-run"])

    assert result.exit_code == 0, result.output
    now = yaml.safe_load(result.stdout)
    for name, stored in yaml.safe_load(config.read_text()).items():
        if isinstance(stored, dict):
            assert stored.items() <= now[name].items()
        else:
            assert stored == now[name]
    checkpoint = checkpoints.latest(run / "checkpoints")
    stored = json.loads((checkpoint.path / "checkpoint.json").read_text())
    assert stored.items() <= checkpoint.manifest.model_dump(mode="json").items()


@pytest.mark.essential
def test_it_resumes_and_logs_every_key_that_it_did(run, start_engine, monkeypatch):
    before = read_lines(run / "metrics.jsonl")
    engine = start_engine(Tiny(run.parent / "model", run / "draft"))
    monkeypatch.setattr(grpo, "Session", partial(Session, engines=[engine.url]))

    result = CliRunner().invoke(app, ["train", "--resume", "--out", str(run), "--set", "steps=3"])

    assert (result.exit_code, result.stdout[:8]) == (0, "step 3/3"), result.output
    *kept, new = rows = read_lines(run / "metrics.jsonl")
    assert (kept, wandb_history(run)) == (before, rows)
    assert set(before[-1]) <= set(new)
    assert (new["sync/verified_engines"], new["train/logprob_gap"] < 1e-4) == (1, True)
    checkpoint = run / "checkpoints" / "000003"
    assert torch.load(checkpoint / "trainer.pt")["optimizer"]["state"][0]["step"] == 3
    draft_steps = load_file(checkpoint / "draft/training/state.safetensors")["step.fc.weight"]
    assert draft_steps == sum(row["draft/updates"] for row in rows) > new["draft/updates"]
