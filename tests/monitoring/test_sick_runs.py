import asyncio
import math
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from typer.testing import CliRunner

from sglang_bridge import liveness
from sglang_bridge.errors import EngineError, EngineStoppedError, NotFiniteError
from sglang_bridge.launch import ray_instance
from specroll import HealthError, Session, grpo
from specroll.cli import app
from specroll.config.settings import config_for
from specroll.monitor.diagnose import EngineHealth, diagnose
from specroll.monitor.policy import PolicyWatch, Precision
from specroll.session.worker import TrainerWorker
from tests.support.episodes import FREE, PROMPTS, flat, manager_for, play
from tests.support.runs import read_lines, write_config
from tests.support.tiny import perturb


def alarms(readings, precision=Precision.SIXTEEN_BITS, max_gap=None):
    watch = PolicyWatch(max_gap)
    found = (watch.observe(gap, norm, precision) for gap, norm in readings)
    return [next((alarm.name for alarm in each), None) for each in found]


def test_the_gaps_limit_starts_from_the_precision_and_is_then_calibrated():
    differ = "log-probs-differ"
    gaps = [(gap, 1) for gap in (0.21, 0.06, 0.01, 0.01, 0.045, 0.06, None)]
    assert alarms(gaps) == [differ, None, None, None, None, differ, None]
    assert alarms(gaps, max_gap=0.3) == [None] * 7
    assert alarms([(0.03, 1)], Precision.FLOAT32) == [differ]


def test_only_a_gross_gap_that_lasts_means_wrong_samples():
    def verdicts(gaps, max_gap=None):
        watch = PolicyWatch(max_gap)
        found = (watch.observe(gap, None, Precision.SIXTEEN_BITS) for gap in gaps)
        return [any(alarm.means_wrong_samples for alarm in each) for each in found]

    assert not any(verdicts([0.15] * 5 + [0.5, 0.5, 0.01, 0.5, 0.5]))
    assert verdicts([0.5, 0.5, None, 0.5]) == [False, False, False, True]
    assert not any(verdicts([0.15] * 5, max_gap=0.001) + verdicts([0.5] * 5, max_gap=0.3))


def test_one_bad_gradient_is_no_divergence():
    norms = [(0, norm) for norm in (math.inf, 1, math.nan, math.inf)]
    assert alarms([*norms, (0, 1), (math.nan, None)]) == [
        None,
        None,
        None,
        *["policy-diverged", None, "policy-diverged"],
    ]


@pytest.mark.parametrize("kind", ["eagle3", "none"])
def test_the_gap_is_from_before_the_first_step_and_a_wrong_scale_raises_it(
    qwen3, shared_engine, join, kind
):
    engine = shared_engine(qwen3, reproducible=True, **{} if kind == "eagle3" else {"draft": None})
    policy, reference = qwen3.load(), perturb(qwen3.load(), 0.05)

    def iterate():
        with session.capture(batch := session.rollout(PROMPTS)):
            for part in batch.split(4):
                for model in (reference, policy):
                    part.log_probs(model(**part.inputs).logits)
                perturb(policy, 0.005)
        return session.sync()

    with join(engine, f"draft.kind={kind}", policy=policy) as session:
        assert iterate()["train/logprob_gap"] < 1e-4
        for layer in policy.model.layers:
            layer.self_attn.scaling /= 4
        iterate()
    events = read_lines(session.out / "events.jsonl")
    assert [e["step"] for e in events if e["name"] == "log-probs-differ"] == [1]


@pytest.mark.contract
@pytest.mark.parametrize("kind", ["eagle3", "none"])
def test_the_gap_is_measured_on_stale_batches_without_the_policys_progress(
    qwen3, shared_engine, join, kind
):
    engine = shared_engine(qwen3, reproducible=True, **{} if kind == "eagle3" else {"draft": None})
    policy, reference = qwen3.load(), perturb(qwen3.load(), 0.05)
    settings = [f"draft.kind={kind}", "rollout.max_staleness=1", "rollout.temperature=0.7"]

    def gap_of(batch):
        with session.capture(batch):
            for part in batch.split(3):
                part.forward(reference)
                part.log_probs(policy(**part.inputs).logits)
        return session.sync()["train/logprob_gap"]

    with join(engine, *settings, "rollout.max_reasoning_chars=null", policy=policy) as session:
        batch = session.rollout(PROMPTS[:2])
        perturb(policy, 0.02)
        session.sync()
        (part,) = batch.split(8)
        assert (part.forward(policy) - part.rollout_log_probs).abs().mean() > 0.02
        assert gap_of(batch) < 1e-4
        with torch.autocast("cpu"):  # whose rounding is no fault
            assert gap_of(batch) > 1e-4
        assert not session._trainer.is_float32
        for layer in policy.model.layers:
            layer.self_attn.scaling /= 4
        assert gap_of(batch) > 0.1
    events = read_lines(session.out / "events.jsonl")
    assert [e["step"] for e in events if e["name"] == "log-probs-differ"] == [3]


def test_dropout_is_off_in_the_adapters_and_the_base(qwen3, capsys):
    policy = get_peft_model(
        qwen3.load(),
        LoraConfig(lora_dropout=0.5, target_modules="all-linear", init_lora_weights=False),
    )
    policy.get_base_model().model.layers[0].self_attn.attention_dropout = 0.5
    tokens = torch.arange(20)[None]
    served = policy.eval()(tokens).logits
    assert not policy.train()(tokens).logits.allclose(served)
    TrainerWorker(config_for(str(qwen3.model), ["draft.kind=none"]), policy)
    assert policy.train()(tokens).logits.equal(served)
    assert "dropout is turned off" in capsys.readouterr().err


def overflow(policy):
    """The weights stay finite, so a sync takes them."""
    policy.model.layers[1].post_attention_layernorm.weight.data.fill_(1e30)


@pytest.fixture
def diverge(engine, tmp_path, monkeypatch):
    """Trains until a run diverges, and returns its alarms with their steps, and its checkpoints."""

    def train(before_step):
        step = grpo.Learner.step
        monkeypatch.setattr(grpo, "Session", partial(Session, engines=[engine.url]))
        monkeypatch.setattr(grpo.Learner, "step", lambda self: before_step(self) or step(self))
        monkeypatch.setattr("specroll.storage.retention.Retention.best", None)  # which is by chance
        settings = ["steps=9", "checkpoint.keep=1", f"draft.path={engine.tiny.draft}"]
        run = tmp_path / "run"
        command = ["train", str(write_config(tmp_path, engine.tiny)), "--out", str(run)]
        result = CliRunner().invoke(app, command + [w for one in settings for w in ("--set", one)])
        assert (result.exit_code, "The policy has diverged" in result.stderr) == (1, True)
        assert "Done" not in result.output
        events = [(event["name"], event["step"]) for event in read_lines(run / "events.jsonl")]
        return events, sorted(path.name[:15] for path in (run / "checkpoints").iterdir())

    return train


@pytest.mark.essential
def test_a_diverged_run_stops_and_keeps_its_last_sound_checkpoint(diverge):
    def spoil_gradients(learner):
        if learner.steps_begun >= 2:
            learner.policy.lm_head.weight.grad.fill_(math.inf)

    assert diverge(spoil_gradients) == ([("policy-diverged", 3)], ["000001", "diverged-000003"])


def test_a_step_that_makes_the_policy_overflow_is_not_blamed_on_the_engine(diverge):
    def take_a_huge_step(learner):
        if learner.steps_begun == 1:
            overflow(learner.policy)

    assert diverge(take_a_huge_step) == ([("policy-diverged", 1)], ["000001"])


@pytest.mark.contract
@pytest.mark.parametrize(
    ("kind", "grad_norm"), [("eagle3", 1), ("eagle3", math.nan), ("none", 1)], ids=str
)
def test_a_script_cannot_sample_from_weights_that_overflow_until_it_syncs_sound_ones(
    qwen3, shared_engine, join, kind, grad_norm
):
    engine = shared_engine(qwen3, reproducible=True, **{} if kind == "eagle3" else {"draft": None})
    unlimited = "rollout.max_reasoning_chars=null"  # the oldest xgrammar has no such limit
    with join(engine, f"draft.kind={kind}", unlimited, policy=(policy := qwen3.load())) as session:
        session.rollout(PROMPTS[:1])
        overflow(policy)
        with pytest.raises(HealthError, match="The policy has diverged, so the run stops"):
            session.sync({"train/grad_norm": grad_norm})
        assert read_lines(session.out / "metrics.jsonl")[-1]["health/diverged"] == 1
        assert not (session.out / "stopped").exists()
        with pytest.raises(HealthError, match="The policy has diverged"):
            session.rollout(PROMPTS[:1])
        with pytest.raises(NotFiniteError, match="may have diverged"):
            engine.greedy()
        policy.load_state_dict(qwen3.load().state_dict())
        assert "health/diverged" not in session.sync()
        assert session.rollout(PROMPTS[:1]).total_groups == 1
    assert [e["name"] for e in read_lines(session.out / "events.jsonl")] == ["policy-diverged"]


def test_nan_on_only_some_engines_is_their_fault():
    sick = EngineHealth("sick", is_not_finite=True)
    assert [alarm.name for alarm in diagnose([sick, EngineHealth("sound")])] == ["bad-engine"]
    assert diagnose([sick, EngineHealth("sound")])[0].means_wrong_samples
    found = diagnose([sick, EngineHealth("dead", problem="it is dead")])
    assert [alarm.name for alarm in found] == ["policy-diverged", "out-of-service"]


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(liveness, "POLL_S", 0.1)
    monkeypatch.setattr(liveness, "ANSWER_DEADLINE_S", 2)


@pytest.mark.contract
@pytest.mark.essential
def test_a_stopped_engine_is_noticed_and_a_paused_one_is_waited_for(engine, quick_polls):
    with engine.frozen(), pytest.raises(EngineStoppedError, match="a signal has stopped"):
        engine.greedy()

    async def generate_across_a_pause():
        await engine.client.pause()
        reply = asyncio.ensure_future(engine.client.generate([5], max_new_tokens=1))
        await asyncio.sleep(1.5)
        await engine.client.resume()
        return await reply

    assert len(asyncio.run(generate_across_a_pause()).tokens) == 1


def test_a_rollout_goes_on_without_an_engine_whose_server_has_stopped(
    engine, shared_engine, quick_polls
):
    other = shared_engine(engine.tiny)
    (server := other.processes()[0]).suspend()
    try:
        rollout = manager_for(engine.tiny.model).rollout([other.url, engine.url], PROMPTS)
        episodes = flat(asyncio.run(rollout))
    finally:
        server.resume()
    assert {span.engine for episode in episodes for span in episode.spans} == {engine.url}
    assert [episode.error for episode in episodes] == [None] * 12
    assert {type(fault) for e in episodes for _, fault in e.faults} == {EngineStoppedError}


@pytest.mark.contract
def test_engines_with_an_api_key_are_used(qwen3, start_engine, join, monkeypatch):
    monkeypatch.setenv("SPECROLL_API_KEY", "a-key-for-users")
    engine = start_engine(qwen3, extra_flags=("--api-key", "a-key-for-users"))
    with join(engine, *(f"rollout.{k}={v or 'null'}" for k, v in FREE.items())) as session:
        assert session.rollout(PROMPTS).failed == []
        assert session.sync()["sync/verified_engines"] == 1
    files = [file for file in session.out.rglob("*") if file.is_file()]
    assert [file for file in files if b"a-key-for-users" in file.read_bytes()] == []
    monkeypatch.delenv("SPECROLL_API_KEY")
    with pytest.raises(EngineError, match="SPECROLL_API_KEY"):
        play(engine, retries=0, **FREE)


def test_ray_failing_to_start_is_a_message(tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 120)).mkdir()  # too long for a socket's path
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    starting = ray_instance.ray_instance(tmp_path / "ray")
    with pytest.raises(EngineError, match=r"(?s)Ray did not start.*TMPDIR"), starting:
        pass
