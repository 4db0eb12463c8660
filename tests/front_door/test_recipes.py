"""Evaluation, dynamic sampling and overlap, as a training script uses them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from rollout import Prompt, Trajectory
from specroll import Batch, ConfigError, RolloutError, Session, grpo
from tests.support import environments, task
from tests.support.commands import run
from tests.support.environments import Tally, states
from tests.support.episodes import PROMPTS
from tests.support.runs import read_lines, write_config
from tests.support.tiny import perturb


def passes(policy, batch):
    for part in batch.split(4):
        part.log_probs(policy(**part.inputs).logits)


def test_an_evaluation_joins_the_row_and_nothing_else_sees_it(engine, join):
    def reward(episode):
        return {"reward": int(episode.label), "format": 0.5}

    policy = engine.tiny.load()
    with join(engine, policy=policy, reward=reward) as session:
        greedy = session.evaluate(PROMPTS[1:2] * 2, "held_out", temperature=0)
        session.evaluate(PROMPTS[2:], "held_out", temperature=0)
        with session.capture(batch := session.rollout(PROMPTS[:1])):
            passes(policy, batch)
        row = session.sync()
        for name, settings, reason in [("../x", {}, "name"), ("x", {"top": 1}, "no such setting")]:
            with pytest.raises(ConfigError, match=reason):
                session.evaluate(PROMPTS, name, **settings)
        session.evaluate(PROMPTS[:1], top_p=0.5)
    assert (greedy["eval/held_out/reward"], row["eval/held_out/reward"]) == (5, 16 / 3)
    assert (row["rollout/reward"], row["rollout/equal_groups_share"]) == (4, 1)
    assert row["rollout/scores/format"] == row["eval/held_out/scores/format"] == 0.5
    assert (
        row["draft/captured_tokens"] == batch.sampled_tokens == 4 * row["rollout/response_length"]
    )
    assert (row["tools/add/calls"], row["tools/add/errors"]) == (4, 0)
    saved = read_lines(session.out / "evaluations" / "held_out" / "000000.jsonl")
    assert (len(saved), saved[0]["tokens"]) == (3, saved[1]["tokens"])
    assert len(read_lines(session.out / "trajectories" / "000000.jsonl")) == 4
    last = read_lines(session.out / "metrics.jsonl")[-1]
    assert (last["rollout/step"], last["eval/eval/reward"]) == (1, 4)


def test_filtered_and_joined_batches_are_shared_out_anew(monkeypatch):
    monkeypatch.setattr("specroll.trainer.batch.Part", lambda episodes, *_: episodes)
    groups = [[Trajectory(Prompt("-", n), [0], reward=0.0)] for n in range(6)]

    def labels(select):
        shares = (select(Batch(groups, None, 1.0, rank, 2)) for rank in range(2))
        return [[[e.label for e in part] for part in share.split(9)] for share in shares]

    def even(batch):
        return batch.filter(lambda group: group[0].label % 2 == 0)

    assert labels(even) == [[[0, 4]], [[2]]]
    assert labels(lambda batch: (even(batch) + batch).take(4)) == [[[0, 4]], [[2, 0]]]
    assert labels(lambda batch: batch.take(0)) == [[], []]
    for rank in range(2):
        with pytest.raises(ValueError, match="too few groups"):
            Batch(groups, None, 1.0, rank, 2).take(1).split(9)
    (lone := Batch(groups, None, 1.0)).groups = groups[:2]  # as a script may filter them
    assert len(lone.split(1)) == 2


def test_capture_takes_every_batch_once_and_an_empty_one(engine, join, capfd):
    policy = engine.tiny.load()
    with join(engine, "rollout.samples_per_prompt=1", policy=policy) as session:
        first, second = session.rollout(PROMPTS[:1]), session.rollout(PROMPTS[1:])
        assert capfd.readouterr().err.count("a group has one scored episode") == 1
        with session.capture(empty := first.filter(lambda group: False)):
            passes(policy, empty)
        with session.capture(first), session.capture(first):
            for batch in (first, second, first + second):
                passes(policy, batch)
        assert session.sync()["draft/captured_tokens"] == (first + second).sampled_tokens


class Gate:
    """A tool that holds its episodes until it is opened."""

    def __init__(self):
        self.arrivals, self.is_open = threading.Semaphore(0), threading.Event()

    def add(self, a: task.Digit, b: task.Digit) -> int:
        """Add two digits."""
        self.arrivals.release()
        self.is_open.wait()
        return a + b

    def wait_for(self, episodes):
        assert all(self.arrivals.acquire(timeout=60) for _ in range(episodes))


@pytest.mark.essential
def test_a_sync_lands_in_mid_episode_and_each_token_has_its_version(engine, join):
    gate, policies = Gate(), [engine.tiny.load(), engine.tiny.load()]
    with join(engine, "rollout.max_staleness=1", policy=policies[1], tools=[gate.add]) as session:
        session.submit(PROMPTS)
        gate.wait_for(12)
        perturb(policies[1])
        assert "rollout/reward" not in session.sync()
        for refused in (session.sync, session.sleep):
            with pytest.raises(RolloutError, match="Wait for its batch first"):
                refused()
        gate.is_open.set()
        with session.capture(batch := session.next_batch()):
            (part,) = batch.split(12)
            logits = [policy(**part.inputs).logits for policy in policies]
        row = session.sync()
        with pytest.raises(RolloutError, match="Call `submit`"):
            session.next_batch()
    assert [episode.weight_versions for episode in batch.trajectories] == [["0", "1"]] * 12
    old, new = (part.log_probs(one) - part.rollout_log_probs for one in logits)
    assert torch.where(part.weight_versions == 0, old, new).abs().max() < 1e-3 < new.abs().mean()
    assert (row["train/logprob_gap"] < 1e-4, row["health/alarms"]) == (True, 0)
    assert row["rollout/staleness"] == pytest.approx(1 - part.weight_versions.float().mean())


def test_a_sync_lands_in_mid_turn(engine, join):
    policies = [engine.tiny.load(), engine.tiny.load()]
    settings = ["max_staleness=1", "top_k=50", "max_response_tokens=200", "temperature=3"]
    settings += ["tool_choice=none", "reasoning=auto", "max_reasoning_chars=null"]
    overrides = [f"rollout.{setting}" for setting in settings]
    with join(engine, *overrides, policy=policies[1], tools=[]) as session:
        engine.stock.post("slow_down", {"forward_sleep_time": 0.05})
        try:
            session.submit(PROMPTS)
            steps = sum(engine.handshake().accept_histogram)
            while sum(engine.handshake().accept_histogram) == steps:
                pass
            perturb(policies[1])
            session.sync()
        finally:
            engine.stock.post("slow_down", {"forward_sleep_time": None})
        (part,) = session.next_batch().split(12)
    assert ["0", "1"] in [episode.weight_versions for episode in part.trajectories]
    old, new = (part.log_probs(policy(**part.inputs).logits) for policy in policies)
    own = torch.where(part.weight_versions == 0, old, new)
    assert (own - part.rollout_log_probs).abs().max() < 1e-3


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_a_sync_beside_a_threads_rollout_is_refused_or_allowed(engine, join, max_staleness):
    gate = Gate()
    session = join(engine, f"rollout.max_staleness={max_staleness}", tools=[gate.add])
    with session, ThreadPoolExecutor() as threads:
        rollout = threads.submit(session.rollout, PROMPTS)
        gate.wait_for(12)
        try:
            session.sync()
        except RolloutError as error:
            refusal = str(error)
        else:
            refusal = ""
        gate.is_open.set()
        assert ("raise rollout.max_staleness" in refusal) == (not max_staleness)
        assert (rollout.result().failed, session.step) == ([], max_staleness)
        assert session.sync()["tools/add/calls"] == 12


def test_closing_a_session_closes_the_environments_under_way(engine, join, tmp_path):
    (folder := tmp_path / "files").mkdir()
    with join(engine, tools=[], environment=partial(Tally, folder, delay_s=20)) as session:
        session.submit(PROMPTS)
        while states(folder)[0] < 12:
            pass
    assert states(folder) == (0, 12)


def by_rank(group):
    return sorted(range(len(group)), key=lambda n: group[n].reward)


def test_train_and_rollout_take_a_whole_recipe(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "Session", partial(Session, engines=[engine.url]))
    prompts, out = tmp_path / "prompts.jsonl", tmp_path / "run"
    shared = [f"task.environment={environments.__name__}:Tally", "rollout.max_response_tokens=150"]
    settings = [f"draft.path={engine.tiny.draft}", "steps=3", "task.tools=[]", "task.reward=null"]
    settings += [f"task.group_reward={__name__}:by_rank", "rollout.max_staleness=1", *shared]
    settings += [f"eval.prompts.sums={prompts}@[:2]", "eval.every=2", "eval.rollout.temperature=0"]

    config = write_config(tmp_path, engine.tiny)
    assert "Tally" in run("train", config, "--dry-run", settings=settings)
    assert "final | sums reward" in run("train", config, "--out", out, settings=settings)
    rows = read_lines(out / "metrics.jsonl")
    assert ["eval/sums/reward" in row for row in rows] == [True, False, True, True]
    assert [row["rollout/staleness"] > 0 for row in rows[:3]] == [False, True, True]
    assert max(row["train/logprob_gap"] for row in rows[:3]) < 1e-4
    saved = read_lines(out / "trajectories" / "000002.jsonl")
    assert sorted(line["reward"] for line in saved[:4]) == [0, 1, 2, 3]
    run("train", "--out", out, "--resume", settings=["steps=4"])
    assert "eval/sums/reward" in read_lines(out / "metrics.jsonl")[3]  # it may be the best

    files = ["--model", engine.tiny.model, "--prompts", prompts, "--out", tmp_path / "own.jsonl"]
    run("rollout", engine.url, *files, settings=[*shared, "rollout.samples_per_prompt=1"])
    assert {"sums" in line["scores"] for line in read_lines(tmp_path / "own.jsonl")} == {True}
