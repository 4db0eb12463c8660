"""A user's agent on a real engine, from its calls to the trainer."""

from collections import Counter
from functools import partial

import pytest

from specroll import Session, grpo
from specroll.trainer.dataset import read_episodes
from tests.support import agents
from tests.support.commands import run
from tests.support.episodes import PROMPTS
from tests.support.runs import read_lines, write_config

LONG = ["rollout.max_turns=4", "rollout.max_response_tokens=400", "rollout.samples_per_prompt=3"]


@pytest.mark.essential
def test_each_sampled_token_is_trained_on_once_with_its_episodes_advantage(engine, join):
    policy = engine.tiny.load()
    with join(engine, *LONG, policy=policy, agent=agents.delegating, tools=(), reward=None) as run:
        batch = run.rollout(PROMPTS[:1]) + run.rollout(PROMPTS[1:2])
        trained, advantages = Counter(), {}
        with run.capture(batch):
            for part in batch.split(5):
                log_probs = part.log_probs(policy(**part.inputs).logits)
                assert (log_probs - part.rollout_log_probs).abs().max() < 1e-3
                for index, value in zip(part.trajectory_index, part.advantages, strict=True):
                    trained[part.trajectories[index]] += 1
                    advantages[part.trajectories[index]] = float(value)
        row = run.sync()

    episodes = [episode for group in batch.groups for episode in group]
    for episode in episodes:
        (branch,) = episode.branches
        assert trained[episode] + trained[branch] == episode.scores["tokens"]
        assert (advantages[branch], branch.reward) == (advantages[episode], episode.reward)
    for group in batch.groups:
        assert sum(advantages[episode] for episode in group) == pytest.approx(0, abs=1e-4)
    assert any(advantages.values())
    assert (row["rollout/episodes"], row["rollout/turns"], row["health/alarms"]) == (6, 4, 0)
    assert row["rollout/response_length"] == pytest.approx(batch.sampled_tokens / 6)
    assert (row["tools/valid_call_rate"], row["train/logprob_gap"] < 1e-4) == (1, True)
    assert row["spec/accept_length"] > 1.5
    lines = read_lines(run.out / "trajectories" / "000000.jsonl")
    assert [line["group"] for line in lines] == [0, 0, 0, 1, 1, 1]
    saved = read_episodes(run.out, engine.tiny.model, 333)
    assert [one.tokens for one in saved] == [one.tokens for one in batch.trajectories]


def test_train_and_rollout_take_an_agent_with_overlap_and_evaluations(
    engine, tmp_path, monkeypatch
):
    train_and_roll_out(engine, tmp_path, monkeypatch, workers=0)


def test_they_do_so_on_ray_workers(qwen3, start_engine, tmp_path, monkeypatch):
    train_and_roll_out(start_engine(qwen3), tmp_path, monkeypatch, workers=1)


def train_and_roll_out(engine, tmp_path, monkeypatch, workers):
    monkeypatch.setattr(grpo, "Session", partial(Session, engines=[engine.url]))
    prompts, out = tmp_path / "prompts.jsonl", tmp_path / "run"
    shared = [f"task.agent={agents.__file__}:delegating", *LONG, f"rollout.workers={workers}"]
    settings = [f"draft.path={engine.tiny.draft}", "task.tools=[]", "task.reward=null", *shared]
    settings += ["rollout.max_staleness=1", "data.prompts_per_step=1", "steps=3"]
    settings += [f"eval.prompts.sums={prompts}@[:1]", "eval.rollout.temperature=0"]

    config = write_config(tmp_path, engine.tiny)
    assert "delegating" in run("train", config, "--dry-run", settings=settings)
    run("train", config, "--out", out, settings=settings)
    rows = read_lines(out / "metrics.jsonl")
    assert rows[0]["eval/sums/turns"] == 4
    assert [row["rollout/staleness"] > 0 for row in rows[:2]] == [False, True]
    assert max(row["train/logprob_gap"] for row in rows[:2]) < 1e-4

    files = ["--prompts", f"{prompts}@[:2]", "--out", tmp_path / "own.jsonl"]
    run("rollout", engine.url, "--model", engine.tiny.model, *files, settings=shared)
    lines = read_lines(tmp_path / "own.jsonl")
    assert [(line["group"], len(line["branches"])) for line in lines] == [(0, 1)] * 3 + [(1, 1)] * 3
