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

from benchmarks import gpu_rollout as gpu
from sglang_bridge.adaptive_steps import (
    AdaptiveStepPolicy,
    adaptive_config,
    graph_batch_sizes,
    step_counts,
)
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.probe import Probe
from sglang_bridge.protocol import DecodeStats
from sglang_bridge.savings import SavingsMeter
from specroll.config.settings import config_for
from specroll.monitor.trends import SpeedupWatch
from specroll.session.orchestrator import Orchestrator
from tests.support import patches
from tests.support.episodes import PROMPTS, flat, play
from tests.support.runs import read_lines
from tests.support.tiny import with_new_map


def cost(batch, steps, context=0):
    """Bound by memory up to 32 rows, and by compute from there."""
    return max(1, batch * (steps + 1) / 32) + 0.05 * steps + context


def decode(chooser, batch, acceptance, rng, count=1000, context=0):
    """Returns how often each step count ran, and the true speed-up."""
    chosen, spent, plain = Counter(), 0, 0
    for _ in range(count):
        choice = chooser.choose(batch)
        draws = ([rng.random() < acceptance for _ in range(choice.steps)] for _ in range(batch))
        accepted = [len(list(takewhile(bool, own))) for own in draws]
        seconds = cost(batch, choice.steps, context)
        noise = rng.choice([0.97, 1, 1, 1.03] * 10 + [20])  # with stalls
        chooser.record(choice, accepted, seconds * noise)
        chosen[choice.steps] += 1
        spent += seconds
        plain += cost(batch, 0, context) * (1 + sum(accepted) / batch)
    return chosen, plain / spent


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("batch", "best"), [(1, 3), (7, 3), (16, 1), (64, 0)])
def test_each_batch_size_gets_its_fastest_count(batch, best, seed):
    chooser = AdaptiveStepPolicy(range(4), overlaps=seed == 0)
    chosen, speedup = decode(chooser, batch, 0.7, random.Random(seed), 2000)
    assert chosen[best] > 1800
    assert speedup > 0.97


def test_a_longer_context_gets_a_deeper_chain_at_once():
    chooser, rng = AdaptiveStepPolicy(range(4)), random.Random(0)
    assert decode(chooser, 64, 0.7, rng, 500)[0][0] > 450
    assert decode(chooser, 64, 0.7, rng, 100, context=30)[0][3] > 70


def test_drafting_stops_with_a_dead_draft_and_comes_back_with_a_live_one():
    chooser, rng = AdaptiveStepPolicy(range(4)), random.Random(0)
    for acceptance, best in ((0.7, 3), (0.0, 0), (0.7, 3)):
        chooser.on_new_draft()
        assert decode(chooser, 8, acceptance, rng)[0][best] > 900


@pytest.mark.parametrize(("batch", "acceptance", "least"), [(64, 0.0, 0.97), (1, 0.9, 3.8)])
def test_a_short_rollout_loses_little_to_trials(batch, acceptance, least):
    """Any draft token doubles the large batch's cost. The small one's best count gives 4.2."""
    chooser = AdaptiveStepPolicy(step_counts(7, "cpu"))
    assert decode(chooser, batch, acceptance, random.Random(0), 400)[1] > least


def test_a_deep_limit_adds_few_counts():
    assert adaptive_config(8, "cpu")["1"]["candidate_steps"] == [0, 1, 2, 3, 5, 7, 8]
    assert adaptive_config(8)["1"]["candidate_steps"] == [0, 1, 3, 7, 8]


@pytest.mark.parametrize(
    ("settings", "depth"),
    [
        ([], 7),
        (["engine.draft_steps=3"], 3),
        (["engine.adaptive_steps=false"], 3),
        (["engine.draft_topk=2"], 3),
        (["engine.flags=[--enable-two-batch-overlap]"], 3),
    ],
)
def test_only_a_chain_that_can_turn_itself_down_is_deep_by_default(settings, depth):
    assert config_for("any", settings).engine.draft_steps == depth


def test_a_stall_cannot_make_a_dead_draft_look_fast():
    chooser = AdaptiveStepPolicy(range(4))
    for _ in range(20):
        choice = chooser.choose(1)
        chooser.record(choice, [0], [9.0, 1.1, 1.2, 1.3][choice.steps])
    assert min(range(4), key=partial(chooser.costs.seconds, 1)) == 0


@pytest.mark.parametrize("load", ["256 short", "8 long"])
def test_on_a_simulated_h100_the_policy_nears_the_oracle_and_knows_what_it_saved(load):
    fit, errors = gpu.fit_costs()
    h100 = gpu.Hardware(fit, graph_batch_sizes(256))
    rollouts = [gpu.Requests(gpu.LOADS[load], 2.5, seed) for seed in range(2)]
    plain_s = sum(gpu.plain_seconds(requests, h100) for requests in rollouts)
    adaptive = gpu.run(rollouts, h100, gpu.Product(h100, step_counts(7)))
    assert errors.max() < 0.06
    assert sum(adaptive[0]) < 1.03 * sum(gpu.run(rollouts, h100, gpu.Oracle(h100, 7))[0])
    for seconds, saved_s in (adaptive, gpu.run(rollouts, h100, gpu.Fixed(3))):
        assert saved_s == pytest.approx(plain_s - sum(seconds), rel=0.1)


class Cpu:
    """Each row costs as much as the last, and the timings are noisy."""

    noise, overlaps = 0.1, False

    def seconds(self, batch, context, steps):
        draft = 0 if steps is None else (4 + 0.6 * batch) * max(1, steps)
        return (48 + 5.2 * batch + 2.4 * batch * (1 + (steps or 0)) + draft) / 1e3, draft / 1e3


@pytest.mark.parametrize("batch", [16, 64])
def test_the_saving_is_right_over_rollouts_of_a_few_costly_steps(batch):
    lengths = {0: 55, 0.5: 66, 0.9: 80, 1: 100}
    rollouts = [gpu.Requests((lengths, batch), 3.4, seed) for seed in range(30)]
    plain_s = sum(gpu.plain_seconds(requests, Cpu()) for requests in rollouts)
    seconds, saved_s = gpu.run(rollouts, Cpu(), gpu.Product(Cpu(), step_counts(7, "cpu")))
    assert saved_s == pytest.approx(plain_s - sum(seconds), rel=0.15)


@pytest.mark.parametrize(
    ("request_ms", "row_ms", "attention_ms"), [(5, 0.5, 0), (0, 3, 0), (1, 1, 0.004)]
)
def test_at_a_fixed_depth_a_few_plain_passes_tell_what_draft_tokens_cost(
    request_ms, row_ms, attention_ms
):
    def cost_s(width, context):
        return (30 + 8 * (request_ms + width * (row_ms + attention_ms * context))) / 1e3

    meter, contexts, rng = SavingsMeter(), range(100, 1100, 2), random.Random(0)
    for step, context in enumerate(contexts):
        seconds, accepted = cost_s(4, context), dict.fromkeys(range(8), 1)
        rows_s, speed = seconds - cost_s(1, context), rng.uniform(0.9, 1.1)
        known = {} if step % 64 else {"rows_s": rows_s * speed}
        meter.add(accepted, seconds * speed, 0, 4, 8 * context, **known)
    assert meter.take().plain == pytest.approx(2 * sum(cost_s(1, n) for n in contexts), rel=0.03)


@pytest.mark.parametrize("slowdown", [0.5, 2.3])
def test_a_change_in_the_machines_speed_is_not_taken_for_the_cost_of_rows(slowdown):
    def cost_s(size, width):
        return (50 + size * (9 + 2 * width)) / 1e3

    meter, sizes = SavingsMeter(), [16] * 18 + [*range(15, 3, -1)]
    for scale, widths in [(1, (1, 3, 4))] * 4 + [(slowdown, (6,))] * 2:
        for step, size in enumerate(sizes):
            width = widths[step % len(widths)]
            accepted = dict.fromkeys(range(size), 0)
            meter.add(accepted, scale * cost_s(size, width), 0, width, 500 * size)
        plain_s = scale * sum(cost_s(size, 1) for size in sizes)
        assert meter.take().plain == pytest.approx(plain_s, rel=0.02)


def test_a_plain_step_would_mask_and_sample_one_token_of_each_request():
    """The target's pass takes a second at any width, and each token's mask a quarter of one."""
    meter = SavingsMeter()
    for step in range(100):
        meter.add({"only": 1}, 2.0, 0.0, 4, 0, sampling_s=1.0, rows_s=None if step % 64 else 0.0)
    assert meter.take() == pytest.approx((200, 200 * 1.25), rel=0.02)


@pytest.mark.contract
@pytest.mark.parametrize(
    "shape",
    [{}, pytest.param({"draft_topk": 2}, marks=pytest.mark.sglang("has_cpu_speculation"))],
    ids=["chain", "tree"],
)
def test_a_cpu_engine_of_fixed_depth_times_real_plain_passes(qwen3, engine, start_engine, shape):
    fixed = start_engine(qwen3, setup=patches.log_meter, reproducible=True, **shape)
    assert [r.tokens for r in fixed.greedy(41)] == [r.tokens for r in engine.greedy(41)]
    turns = [turn for one in flat(play(fixed, max_reasoning_chars=None)) for turn in one.turns]
    lines = [line.split() for line in fixed.log.read_text().splitlines()]
    errors, tokens, timed, sampling_s = (
        [float(words[1]) for words in lines if words[:1] == [name]]
        for name in ("plain-error", "metered-tokens", "rows-s", "sampling-s")
    )
    assert len(errors) >= len(timed) >= 2
    assert min(sampling_s) > 0  # so no time is counted twice
    assert max(errors) < 1e-4
    # Without each prefill's token, and without any beyond a limit or a grammar's end.
    assert sum(tokens) == 4 * 40 + sum(len(turn.tokens) - 1 for turn in turns)


def test_a_rollouts_first_step_is_not_taken_for_a_stall():
    meter = SavingsMeter()
    for size in (1, 64):
        for _ in range(5):
            meter.add(dict.fromkeys(range(size), 0), float(size), 0.0, 4, 0)
        assert meter.take().spent == 5 * size


@pytest.mark.parametrize("turn_steps", [60, 7])
def test_the_saving_is_that_of_the_slowest_episode(turn_steps):
    """Two episodes of 120 tokens get 4 and 2 a step, and every step takes a second."""
    meter = SavingsMeter()
    for step in range(60):
        fast = {("fast", step // (turn_steps + 4)): 3} if step < 30 else {}
        meter.add(fast | {("slow", step // turn_steps): 1}, 1.0, 0.0, 4, 0)
    assert meter.take() == pytest.approx((60, 120))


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
    assert engine.handshake().decode_stats.speedups == {}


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
    monkeypatch.setattr(plugin, "_running", step := plugin._Pass(None, plugin.Stopwatch("cuda")))
    plugin._time_draft(lambda _: calls.append("extend"), SimpleNamespace(device="cuda"))
    assert calls == ["record", "extend", "record"]
    assert step.draft_s == 0.25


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
    engine = SimpleNamespace(instance="one", decode_stats=stats, draft=None)
    assert SpeedupWatch().observe([engine], rollout_s) == (speedup, 20, [])
