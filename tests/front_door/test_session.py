import asyncio
import shutil
from dataclasses import replace

import pytest
import torch
import wandb
from safetensors.torch import load_file

from draft import Draft, DraftError
from sglang_bridge.counts import AcceptCounts
from specroll import ConfigError, EngineError, Prompt
from specroll.session import worker
from tests.support.runs import BREAK_EVEN, metric_keys, read_lines, wandb_history
from tests.support.tiny import new_model, question

PROMPTS = [Prompt(question(a, 2), str(a + 2)) for a in range(3)]


def test_a_training_script_gets_every_metric_in_wandb_and_on_disk(tiny, shared_engine, join):
    engine, policy = shared_engine(tiny, reproducible=True), tiny.load()
    optimizer, rows = torch.optim.Adam(policy.parameters(), lr=2e-4), []
    with join(engine, "monitor.probe_every=1", policy=policy) as session:
        for _ in range(3):
            batch = session.rollout(PROMPTS)
            with session.capture(batch):
                for part in batch.split(8):
                    log_probs = part.log_probs(policy(**part.inputs).logits)
                    (-log_probs * part.advantages).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            rows.append(session.sync({"train/mine": 1.5}))

    assert read_lines(session.out / "metrics.jsonl") == wandb_history(session.out) == rows
    for step, row in enumerate(rows):
        assert set(row) - BREAK_EVEN | {"draft/lag"} == metric_keys(1) | {"train/mine"}
        assert (row["rollout/step"], row["sync/target_version"]) == (step, step + 1)
        assert row["draft/updates"] == 2
        assert row["draft/captured_tokens"] > 12 * 20
        published = row["sync/draft_version"] > (
            rows[step - 1]["sync/draft_version"] if step else 1
        )
        assert (row.get("draft/lag") == 0) == published
        assert (row["sync/verified_engines"], row["health/alarms"]) == (1, 0)
        assert row["train/logprob_gap"] < 1e-4
        assert row["spec/probe_lag"] == 0
        assert row["spec/probe_accept_length"] == row["spec/expected_accept_length"] > 2
        episodes = read_lines(session.out / "trajectories" / f"{step:06d}.jsonl")
        assert len(episodes) == 12
        assert {version for e in episodes for version in e["weight_versions"]} == {str(step)}
    assert Draft.load(session.out / "draft").version == rows[-1]["sync/draft_version"]


def test_the_draft_can_train_during_the_next_rollout(qwen3, engine, join):
    policy, rows = qwen3.load(), []
    with join(engine, "draft.train_during_rollout=true", policy=policy) as session:
        for _ in range(3):
            batch = session.rollout(PROMPTS)
            with session.capture(batch):
                policy(**batch.split(12)[0].inputs)
            rows.append(session.sync())
    assert [row["draft/updates"] for row in rows] == [0, 2, 2]
    assert {(row["sync/verified_engines"], row["health/alarms"]) for row in rows} == {(1, 0)}
    assert all(row.get("draft/lag", 1) >= 1 for row in rows)
    assert all(
        row["spec/probe_accept_length"] == row["spec/expected_accept_length"] for row in rows
    )


def test_a_probe_that_is_judged_during_the_rollout_still_alarms(qwen3, engine, join, monkeypatch):
    with join(engine, "draft.train_during_rollout=true", "monitor.probe_every=1") as session:
        for _ in range(2):
            session.rollout(PROMPTS)
            session.sync()
        # As if the engine ran another draft than the one that the trainer replays.
        monkeypatch.setattr(worker, "predicted_counts", lambda *_: AcceptCounts(1, 99))
        assert session.sync()["health/alarms"] == 0
        session.rollout(PROMPTS)
        assert session.sync()["health/alarms"] == 1
    assert [e["name"] for e in read_lines(session.out / "events.jsonl")] == ["draft-not-running"]


def test_the_gap_shows_a_policy_that_the_engine_does_not_have(qwen3, engine, join):
    policy = qwen3.load()
    with join(engine, policy=policy) as session:
        batch = session.rollout(PROMPTS)
        policy.lm_head.weight.data *= 0.8
        with session.capture(batch):
            policy(**batch.split(12)[0].inputs)
        assert session.sync()["train/logprob_gap"] > 0.01

        session.rollout(PROMPTS)
        uncaptured = session.sync()
        assert uncaptured["draft/updates"] == uncaptured["draft/captured_tokens"] == 0
        assert read_lines(session.out / "events.jsonl")[-1]["name"] == "nothing-captured"
        assert not {"draft/loss", "train/logprob_gap"} & set(uncaptured)
        with pytest.raises(RuntimeError, match="Nothing was captured"), session.capture(batch):
            policy(torch.tensor([[1, 2, 3]]))


def test_a_nan_policy_is_not_pushed_and_the_session_recovers(qwen3, engine, join):
    policy = qwen3.load()
    with join(engine, policy=policy) as session:
        batch, good = session.rollout(PROMPTS), policy.model.norm.weight.data.clone()
        policy.model.norm.weight.data.fill_(torch.nan)
        with session.capture(batch):  # these features must not poison the draft
            policy(**batch.split(12)[0].inputs)
        with pytest.raises(EngineError, match=r"target's model\.norm\.weight holds NaN"):
            session.sync()
        with pytest.raises(EngineError, match="last sync failed"):
            session.rollout(PROMPTS)

        policy.model.norm.weight.data.copy_(good)
        assert session.sync()["spec/probe_accept_length"] > 2


def test_a_distilled_draft_is_served_in_its_targets_dtype(qwen3, start_engine, join, tmp_path):
    half = replace(qwen3, model=shutil.copytree(qwen3.model, tmp_path / "half"))
    qwen3.load().bfloat16().save_pretrained(half.model)
    with join(start_engine(half), "draft.path=null", policy=qwen3.load()) as session:
        session.rollout(PROMPTS)
    engine = start_engine(half, draft=session.out / "draft", extra_flags=("--dtype", "auto"))
    dtypes = {shard.name: shard.dtype for shard, _ in engine.weight_digests()["draft"]}
    assert (dtypes.pop("d2t"), dtypes.pop("lookup_gate")) == ("int64", "float32")
    assert set(dtypes.values()) == {"bfloat16"}
    assert engine.accept_length() > 1.5


def test_a_session_goes_on_from_another_runs_draft_and_optimizer(qwen3, engine, join, tmp_path):
    policy = qwen3.load()

    def optimizer_steps_after(name, *overrides):
        with join(engine, "draft.learning_rate=1e-12", *overrides, policy=policy) as session:
            batch = session.rollout(PROMPTS)
            with session.capture(batch):
                policy(**batch.split(12)[0].inputs)
            session.sync()
        saved = session.out.rename(tmp_path / name) / "draft" / "training" / "state.safetensors"
        return load_file(saved)["step.fc.weight"]

    assert optimizer_steps_after("first") == 2
    assert optimizer_steps_after("second", f"draft.path={tmp_path}/first/draft") == 4


def test_the_run_goes_on_without_a_dead_engine_and_takes_it_back(qwen3, start_engine, join):
    healthy, mortal = start_engine(qwen3), start_engine(qwen3)
    with join(healthy, others=[mortal.url]) as session:

        def iterate():
            used = {s.engine for e in session.rollout(PROMPTS).trajectories for s in e.spans}
            return used, session.sync()

        mortal.close()
        rows = [session.sync()]
        used_while_dead, row = iterate()
        start_engine(qwen3, port=mortal.port)
        rows += [row, session.sync()]
        used_after, _ = iterate()

    assert [row["sync/verified_engines"] for row in rows] == [1, 1, 2]
    assert (used_while_dead, used_after) == ({healthy.url}, {healthy.url, mortal.url})
    events = [(e["step"], e["name"], e["engine"]) for e in read_lines(session.out / "events.jsonl")]
    assert events == [(0, "out-of-service", mortal.url), (2, "engine-restarted", mortal.url)]


def test_a_notebook_keeps_its_event_loop_and_its_wandb_run(engine, join, tmp_path):

    async def cell():
        with join(engine) as session:
            session.rollout(PROMPTS)
            return session.sync()

    with wandb.init(dir=tmp_path) as run:
        row = asyncio.run(cell())
        run.log({"later": 1})
    first, second = wandb_history(tmp_path)
    assert (first, second["later"]) == (row, 1)


def test_bad_input_is_refused_before_anything_is_written(engine, join, tmp_path):
    with pytest.raises(DraftError, match="for a target with 333 tokens"):
        join(engine, policy=new_model("qwen3", tied=False, vocab_size=300))
    assert not (tmp_path / "run").exists()

    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "metrics.jsonl").write_text("precious")
    with pytest.raises(ConfigError, match="never overwritten"):
        join(engine)
    assert [file.read_text() for file in (tmp_path / "run").iterdir()] == ["precious"]


def test_sleeping_engines_are_woken_by_whatever_needs_them(engine, join):
    engine.stock.post("release_memory_occupation", {})  # by a driver that was then killed
    with join(engine) as session:
        for wake in (session.wake, session.sync, lambda: session.rollout(PROMPTS), session.close):
            session.sleep()
            session.sleep()
            with pytest.raises(EngineError, match="weights are released"):
                engine.weight_digests()
            wake()
            assert engine.weight_digests()
    assert not read_lines(session.out / "events.jsonl")
