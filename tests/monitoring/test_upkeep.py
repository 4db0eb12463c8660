"""What a run leaves out to save time, and when it stops doing so."""

import pytest

from draft import Draft
from draft.training.schedule import Payback
from sglang_bridge.counts import AcceptCounts
from specroll.config.settings import DraftSettings
from specroll.monitor import probe_schedule
from specroll.monitor.probe_schedule import ProbeSchedule
from specroll.monitor.traffic import Traffic
from specroll.session import worker
from specroll.session.orchestrator import Orchestrator
from specroll.trainer.draft_learner import DraftLearner
from tests.support.episodes import PROMPTS


def iterate(session, policy):
    batch = session.rollout(PROMPTS)
    with session.capture(batch):
        policy(**batch.split(12)[0].inputs)
    return session.sync()


def probes_in(rates):
    """Returns the iterations that are probed, where a probe takes 1 s and a rollout 25 s."""
    schedule, probed = ProbeSchedule(every=None), []
    for step, rate in enumerate(rates):
        schedule.observe(Traffic({"a": AcceptCounts.binned([1000 - rate, rate])}, rollout_s=25))
        if schedule.is_due([]):
            schedule.record([], 1.0)
            probed.append(step)
    return probed


def test_the_probe_takes_a_hundredth_of_the_rollouts_time():
    assert probes_in([600, 560, 620] * 3) == [0, 4, 8]


def test_a_fall_that_lookup_cushions_calls_for_a_probe():
    assert probes_in([600, 600, 450, 450, 450]) == [0, 2]


def test_a_probe_follows_each_change_and_each_alarm(qwen3, engine, join, monkeypatch):
    monkeypatch.setattr(probe_schedule, "_ROLLOUT_SHARE", 0)
    monkeypatch.setattr(probe_schedule, "_FALLEN", 0)
    policy = qwen3.load()
    with join(engine, "draft.learning_rate=1e-12", policy=policy) as session:

        def lag_and_alarms():
            row = session.sync()
            assert row["sync/verified_engines"] == 1
            return row["spec/probe_lag"], row["health/open_alarms"]

        session.rollout(PROMPTS)
        assert [lag_and_alarms() for _ in range(3)] == [(0, 0), (1, 0), (2, 0)]
        session.sleep()
        assert lag_and_alarms() == (0, 0)
        session.sleep()
        assert lag_and_alarms() == (1, 0)
        with monkeypatch.context() as broken:  # as if the engine did not run the next draft
            broken.setattr(worker, "predicted_counts", lambda *_, **__: AcceptCounts(1, 99))
            row = iterate(session, policy)
            assert (row["draft/lag"], row["spec/probe_lag"], row["health/alarms"]) == (0, 0, 1)
            assert lag_and_alarms() == (0, 1)
        assert [lag_and_alarms() for _ in range(2)] == [(0, 0), (1, 0)]


def test_an_iteration_without_a_round_keeps_no_features(qwen3, engine, join, monkeypatch):
    policy, kept, uses = qwen3.load(), [], []
    keep, settle = DraftLearner.keep, Payback.settle
    monkeypatch.setattr(DraftLearner, "keep", lambda one, f: kept.extend(f) or keep(one, f))
    monkeypatch.setattr(Payback, "settle", lambda one, use: uses.append(use) or settle(one, use))
    monkeypatch.setattr(Payback, "is_due", property(lambda _: len(uses) == 2))
    with join(engine, policy=policy) as session:
        rows = [iterate(session, policy) for _ in range(3)]

    assert ([row["draft/updates"] for row in rows], len(kept)) == ([2, 0, 2], 24)
    assert not {"draft/captured_tokens", "draft/loss"} & rows[1].keys()
    assert rows[1]["train/logprob_gap"] < 1e-4 < rows[1]["draft/vocab_coverage"]
    assert not any(row["health/alarms"] for row in rows)
    assert [use.iterations_left for use in uses] == [1, 0, None]  # it goes on beyond `steps`
    assert 0 < uses[1].seconds < rows[1]["time/rollout_s"]
    assert 1 + uses[1].accepted / uses[1].verify_steps == rows[1]["spec/accept_length"]


def test_a_probe_does_not_count_as_time_that_a_better_draft_would_shorten(engine):
    before_s = engine.handshake().drafting_s
    engine.accept_length()
    assert engine.handshake().drafting_s == before_s
    engine.greedy()
    assert engine.handshake().drafting_s > before_s


@pytest.mark.parametrize(
    ("given", "distills"),
    [
        ({}, False),
        ({"distill_episodes": 8}, True),
        ({"distill_updates": 8}, True),
        ({"distill_episodes": 0, "distill_updates": 8}, False),
        ({"distill_episodes": 8, "distill_updates": 0}, False),
    ],
)
def test_a_run_distils_only_if_it_is_asked_to(given, distills):
    assert DraftSettings(**given).starts_untrained != distills


def test_an_untrained_draft_starts_at_once_and_learns(qwen3, engine, join, monkeypatch):
    monkeypatch.delattr(Orchestrator, "_distill")
    policy = qwen3.load()
    settings = ["draft.path=null", "draft.distill_updates=0", "draft.max_updates=30"]
    with join(engine, *settings, "monitor.on_alarm=stop", policy=policy) as session:
        rows = [iterate(session, policy) for _ in range(3)]
        saved = Draft.load(session.save() / "draft")

    assert rows[0]["draft/remapped_tokens"] > 0
    assert rows[0]["draft/vocab_coverage"] < 0.9 < rows[-1]["draft/vocab_coverage"]
    assert rows[-1]["spec/accept_length"] > rows[0]["spec/accept_length"] + 0.3
    assert saved.version == rows[-1]["sync/draft_version"] > 0
    assert not any(row["health/alarms"] for row in rows)
