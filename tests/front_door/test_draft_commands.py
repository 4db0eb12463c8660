import json
import re
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from draft import Draft
from rollout import Prompt
from sglang_bridge.launch.process import EngineProcess
from specroll.cli import app
from specroll.trainer.dataset import read_episodes
from tests.support.episodes import flat, play
from tests.support.forking import ForkedServer
from tests.support.runs import write_config
from tests.support.tiny import MOE, Tiny, new_model, question

SMALL = ["draft.vocab_size=96", "draft.distill_updates=60", "draft.distill_learning_rate=5e-3"]


def draft(command, tiny, out, *options, settings=SMALL):
    words = ["draft", command, "--model", tiny.model, "--out", out, *options]
    return CliRunner().invoke(app, [*map(str, words), *(f"--set={s}" for s in settings)])


@pytest.fixture(scope="module")
def played(qwen3, engine_pool, tmp_path_factory):
    """Episodes with tool calls, and the run folder that they are saved in."""
    with engine_pool.lease(qwen3) as engine:
        episodes = flat(play(engine, [Prompt(question(a, 9 - a), "9") for a in range(8)]))
    run = tmp_path_factory.mktemp("run")
    (run / "trajectories").mkdir()
    (run / "trajectories" / "000000.jsonl").write_text(
        "".join(e.to_json() + "\n" for e in episodes)
    )
    return episodes, run


def test_saved_episodes_get_their_masks_back(qwen3, played):
    episodes, run = played
    for saved, original in zip(read_episodes(run, qwen3.model, 333), episodes, strict=True):
        assert saved.sampled.tolist() == original.sampled_positions
        assert saved.masks.allowed(torch.arange(333)).equal(
            original.masks.allowed(torch.arange(333))
        )
        assert not saved.masks.allow_everything


def test_init_and_train_from_trajectories(qwen3, played, start_engine, tmp_path):
    episodes, run = played
    assert draft("init", qwen3, tmp_path / "new", "--trajectories", run).exit_code == 0
    sampled = torch.tensor([e.tokens[at] for e in episodes for at in e.sampled_positions])
    assert Draft.load(tmp_path / "new").vocab.coverage(sampled) > 0.99

    # A buffer this small takes the episodes in several fills.
    options = ["--trajectories", run, "--draft", tmp_path / "new"]
    result = draft(
        "train", qwen3, tmp_path / "trained", *options, settings=[*SMALL, "draft.buffer_mb=1"]
    )

    assert float(re.search(r"60 updates .* held-out episodes: (\S+)\.$", result.stdout)[1]) > 2
    assert start_engine(qwen3, draft=tmp_path / "trained", plugin=False).accept_length() > 2
    again = draft(
        "train",
        qwen3,
        tmp_path / "more",
        "--trajectories",
        run,
        "--draft",
        tmp_path / "trained",
        settings=["draft.distill_updates=1"],
    )
    assert "saved optimizer" in again.stderr
    assert Draft.load(tmp_path / "more").version == 2


def test_train_from_prompts(llama, start_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "specroll.draft_tools.train.EngineProcess", partial(EngineProcess, spawn=ForkedServer)
    )
    write_config(tmp_path, llama)
    settings = [*SMALL, "draft.distill_episodes=32", "rollout.max_response_tokens=48"]
    result = draft(
        "train", llama, tmp_path / "out", "--prompts", tmp_path / "prompts.jsonl", settings=settings
    )
    assert result.exit_code == 0, result.stderr
    assert len(read_episodes(tmp_path / "out", llama.model, 333)) == 32
    assert start_engine(llama, draft=tmp_path / "out").accept_length() > 2


@pytest.mark.parametrize(
    ("kind", "options"), [("qwen2", {"num_hidden_layers": 4}), ("qwen3_moe", MOE)]
)
def test_other_targets_get_a_draft_that_the_engine_runs(
    played, start_engine, tmp_path, kind, options
):
    tiny = Tiny.untrained(tmp_path / "model", new_model(kind, tied=False, **options))
    result = draft(
        "train",
        tiny,
        tmp_path / "out",
        "--trajectories",
        played[1],
        settings=["draft.distill_updates=2"],
    )
    assert result.exit_code == 0, result.stderr
    assert start_engine(tiny, draft=tmp_path / "out").greedy(4)[0].counts.verify_steps


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("{", "line 2: Expecting"),
        ({"tokens": [1, 2]}, "line 2: response_length Field required"),
        ({"tokens": [1, 400], "response_length": 1}, "token 400 is not in this model's"),
        ({"tokens": [1, 2], "response_length": 1, "loss_mask": [1, 1]}, "as long as"),
    ],
)
def test_a_bad_line_is_named(qwen3, tmp_path, line, reason):
    good = json.dumps({"tokens": [1, 2, 3], "response_length": 2})
    (tmp_path / "bad.jsonl").write_text(f"{good}\n{line if line == '{' else json.dumps(line)}\n")
    result = draft("train", qwen3, tmp_path / "out", "--trajectories", tmp_path / "bad.jsonl")
    assert (result.exit_code, reason in result.stderr) == (2, True), result.stderr
