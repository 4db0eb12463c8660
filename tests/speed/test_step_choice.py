import asyncio
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import takewhile
from statistics import median
from types import SimpleNamespace

import pytest
import torch

from sglang_bridge.adaptive_steps import AdaptiveStepPolicy, adaptive_config
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.probe import Probe
from sglang_bridge.protocol import DecodeStats
from specroll.monitor.trends import SpeedupWatch
from specroll.session.orchestrator import Orchestrator
from tests.support.episodes import PROMPTS
from tests.support.runs import read_lines
from tests.support.tiny import with_new_map


def cost(batch, steps):
    """Bound by memory up to 32 rows, and by compute from there."""
    return max(1, batch * (steps + 1) / 32) + 0.05 * steps


def decode(chooser, batch, acceptance, rng, count=1000):
    """Returns how often each step count ran, and the true speed-up."""
    chosen, spent, plain = Counter(), 0, 0
    for _ in range(count):
        steps, is_timed = chooser.choose(batch)
        draws = ([rng.random() < acceptance for _ in range(steps)] for _ in range(batch))
        accepted = [len(list(takewhile(bool, own))) for own in draws]
        seconds = cost(batch, steps) * rng.choice([0.97, 1, 1, 1.03] * 10 + [20])  # with stalls
        chooser.record(batch, steps, accepted, seconds, is_timed=is_timed)
        chosen[steps] += 1
        spent += cost(batch, steps)
        plain += cost(batch, 0) * (1 + sum(accepted) / batch)
    return chosen, plain / spent


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("batch", "best"), [(1, 3), (7, 3), (16, 1), (64, 0)])
def test_each_batch_size_gets_its_fastest_count(batch, best, seed):
    chooser = AdaptiveStepPolicy(range(4), agree=dict, overlaps=seed == 0)
    chosen, speedup = decode(chooser, batch, 0.7, random.Random(seed), 4000)
    assert chosen[best] > 3600
    assert speedup > 0.97
    assert chooser.decode_stats().plain_s / chooser.decode_stats().spent_s == pytest.approx(
        speedup, rel=0.15
    )


def test_drafting_stops_with_a_dead_draft_and_comes_back_with_a_live_one():
    chooser, rng = AdaptiveStepPolicy(range(4), agree=dict), random.Random(0)
    for acceptance, best in ((0.7, {3}), (0.0, {0, 1}), (0.7, {3})):  # 0 and 1 are 5% apart
        chooser.on_new_draft()
        chosen, _ = decode(chooser, 8, acceptance, rng)
        assert sum(chosen[steps] for steps in best) > 900


def test_the_estimate_follows_the_clock_and_leaves_out_the_drafts_upkeep():
    chooser = AdaptiveStepPolicy([0, 3], agree=dict)
    for scale in [1.0] * 300 + [0.5] * 50:  # the machine speeds up between two trials
        before, (steps, is_timed) = chooser.decode_stats(), chooser.choose(1)
        seconds = scale * (2.0 if steps else 1.0)
        chooser.record(1, steps, [steps], seconds, is_timed=is_timed, upkeep_s=scale * 0.1)
    after = chooser.decode_stats()
    assert after.spent_s - before.spent_s == pytest.approx(1.0)
    assert after.plain_s - before.plain_s == pytest.approx(4 * 0.45)


def test_a_deep_limit_adds_few_counts():
    assert adaptive_config(8)["1"]["candidate_steps"] == [0, 1, 2, 3, 5, 7, 8]


def test_a_stall_cannot_make_a_dead_draft_look_fast():
    chooser = AdaptiveStepPolicy(range(4), agree=dict)
    for _ in range(20):
        steps, is_timed = chooser.choose(1)
        chooser.record(1, steps, [0], [9.0, 1.1, 1.2, 1.3][steps], is_timed=is_timed)
    assert 0 < chooser.decode_stats().plain_s <= chooser.decode_stats().spent_s


@pytest.mark.contract
@pytest.mark.sglang("has_cpu_speculation")
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.essential), 2])
def test_an_engine_tries_each_count_and_its_output_does_not_change(
    qwen3, engine, start_engine, ranks
):
    adaptive = start_engine(qwen3, adaptive_steps=True, tensor_parallel=ranks)
    replies = adaptive.greedy(64)
    assert [r.tokens for r in replies] == [r.tokens for r in engine.greedy(64)]
    assert AcceptCounts.total(reply.counts for reply in replies).idle_steps > 0
    speedups = adaptive.handshake().decode_stats.speedups
    assert (sorted(speedups[4]), speedups[4][0]) == ([0, 1, 2, 3], 1)
    assert adaptive.accept_length() == engine.accept_length()
    assert engine.handshake().decode_stats is None


@pytest.mark.contract
def test_a_probe_passes_requests_whose_prompts_are_cached(qwen3, start_engine):
    engine = start_engine(qwen3, extra_flags=("--max-running-requests", "1"))
    cached, options = list(range(3, 99)), {"max_new_tokens": 32, "ignore_eos": True}

    async def finished_before_the_probe():
        rollouts = [
            asyncio.create_task(engine.client.generate(cached, **options)) for _ in range(9)
        ]
        await asyncio.wait(rollouts, return_when=asyncio.FIRST_COMPLETED)
        await Probe([[200, 201]], 2).run(engine.client)
        return sum(not rollout.cancel() for rollout in rollouts)

    assert asyncio.run(finished_before_the_probe()) < 9


def test_a_gpus_upkeep_is_timed_by_events_that_are_read_later(monkeypatch):
    """The events are stand-ins. tests/gpu times real ones."""
    from sglang_bridge.plugin import steps as plugin

    calls = []

    class Event:
        def __init__(self, enable_timing):
            self.record = partial(calls.append, "record")
            self.synchronize = partial(calls.append, "wait")
            self.elapsed_time = lambda end: 250.0

    monkeypatch.setattr(torch.cuda, "Event", Event)
    trial, ordinary = plugin._Choice(1, 0, is_timed=True), plugin._Choice(1, 0, is_timed=False)
    for chosen in (trial, ordinary):
        monkeypatch.setattr(plugin, "_chosen", [chosen])
        plugin._time_draft_extend(lambda _: calls.append("extend"), SimpleNamespace(device="cuda"))
    assert calls == ["record", "extend", "record", "extend"]
    assert (trial.upkeep_s(), ordinary.upkeep_s()) == (0.25, 0)


def test_a_run_says_once_that_a_useless_draft_does_not_pay(qwen3, start_engine, join, tmp_path):
    draft = qwen3.load_draft()
    replace(draft, vocab=with_new_map(draft).vocab).save(tmp_path / "useless")
    engine = start_engine(qwen3, adaptive_steps=True)
    with join(engine, f"draft.path={tmp_path}/useless", "monitor.on_alarm=stop") as session:
        rows = [session.rollout(PROMPTS) and session.sync() for _ in range(4)]
    assert rows[-1]["spec/off_share"] > 0
    # Nothing is accepted, so drafting only adds to the cost of each step.
    assert 0 < median(row["spec/estimated_speedup"] for row in rows) < 1.05
    names = Counter(event["name"] for event in read_lines(session.out / "events.jsonl"))
    assert names["speculation-does-not-pay"] == 1
    assert set(names) <= {"speculation-does-not-pay", "draft-unsuited"}


def test_the_placeholders_steps_are_not_held_against_a_distilled_draft(
    qwen3, start_engine, join, monkeypatch
):
    """The engine's clock is rewritten: the placeholder halves its speed, a draft doubles it."""
    engine, placeholders_s = start_engine(qwen3, adaptive_steps=True), []
    distill, handshake = Orchestrator._distill, EngineClient.handshake

    def noting_the_clock(*args):
        distill(*args)
        placeholders_s.append(asyncio.run(handshake(engine.client)).decode_stats.spent_s)

    async def rewritten(client):
        reply = await handshake(client)
        if reply.decode_stats is None:  # until the engine's first step
            return reply
        spent_s = reply.decode_stats.spent_s
        slow_s = min([spent_s, *placeholders_s])
        plain_s = slow_s / 2 + (spent_s - slow_s) * 2
        # So long that the rest of the rollout, which no draft speeds up, does not count.
        stats = DecodeStats(speedups={}, spent_s=1e6 * spent_s, plain_s=1e6 * plain_s)
        return reply.model_copy(update={"decode_stats": stats})

    monkeypatch.setattr(Orchestrator, "_distill", noting_the_clock)
    monkeypatch.setattr(EngineClient, "handshake", rewritten)
    with join(engine, "draft.path=null") as session:
        session.rollout(PROMPTS)
        row = session.sync()
    assert placeholders_s[0] > 0
    assert row["spec/estimated_speedup"] == pytest.approx(2)


@pytest.mark.parametrize(("rollout_s", "speedup"), [(10, 3), (20, 2), (40, 1.5)])
def test_the_estimate_is_of_the_whole_rollout(rollout_s, speedup):
    """Decoding took 10 s in place of 30, so without a draft the rollout would be 20 s longer."""
    stats = DecodeStats(speedups={}, spent_s=10, plain_s=30)
    engine = SimpleNamespace(instance="one", decode_stats=stats)
    assert SpeedupWatch().observe([engine], rollout_s) == (speedup, [])
