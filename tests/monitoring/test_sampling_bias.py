"""The check of sampling: its arithmetic, what it catches, and what it must let pass."""

from dataclasses import replace
from statistics import fmean, pstdev

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from specroll.monitor.sampling import SamplingWatch
from specroll.trainer.sampling_bias import BiasMeter, Tally
from specroll_core import log_probs
from specroll_core.log_probs import Supports
from specroll_core.surprisal import Surprisal, nucleus_surprisals
from tests.support.episodes import PROMPTS
from tests.support.runs import read_lines
from tests.support.sampled_runs import (
    CONTEXTS,
    VOCABULARY,
    SampledRun,
    by_rejection,
    by_threshold,
    language,
    noise,
)
from tests.support.tiny import perturb

POLICY = language()
TARGET, DRAFT = POLICY.softmax(1), (0.7 * POLICY + noise(1)).softmax(1)
ROUNDED = 0.99 * POLICY + 0.05 * noise(2)
REROUTED = ROUNDED + noise(3) * (torch.arange(CONTEXTS)[:, None] % 16 == 0)
FAULTS = {
    "threshold": SampledRun(POLICY, drawn=by_threshold(TARGET, DRAFT, 0.8)),
    "too hot": SampledRun(POLICY, drawn=(POLICY / 1.1).softmax(1)),
    "too cold, and reported so": SampledRun(POLICY, POLICY / 0.85),
    "proposal": SampledRun(
        POLICY, drawn=by_rejection(TARGET, (1.3 * DRAFT.log()).softmax(1), DRAFT)
    ),
    "rounded and stale": SampledRun(
        POLICY * 1.02, ROUNDED, (ROUNDED / 1.2).softmax(1), is_current=False
    ),
    "filtered": SampledRun(POLICY, drawn=(POLICY / 1.3).softmax(1), keep=lambda _: slice(0, 8)),
}
SOUND = {
    "exact": SampledRun(POLICY, drawn=by_rejection(TARGET, DRAFT, DRAFT)),
    "rounding and routing": SampledRun(POLICY, REROUTED),
    "low entropy": SampledRun(language(4)),
    "the likeliest half is kept": SampledRun(
        POLICY, ROUNDED, keep=lambda excess: excess.argsort()[: len(excess) // 2]
    ),
    "the rarest is kept": SampledRun(language(2), keep=lambda excess: excess.argsort()[-1:]),
    "the rarest fails": SampledRun(language(2), keep=lambda excess: excess.argsort()[:-1]),
    "whole batches are skipped": SampledRun(
        POLICY, keep=lambda excess: (excess.sum() < 0).expand(len(excess))
    ),
    "stale, and now sharper": SampledRun(POLICY * 1.25, ROUNDED, is_current=False),
    "stale, and now with a tail": SampledRun(
        (0.98 * language(3).softmax(1) + 0.02 / VOCABULARY).log(), language(3), is_current=False
    ),
}


def test_blocks_give_the_moments_of_the_allowed_tokens(monkeypatch):
    monkeypatch.setitem(log_probs._BLOCK_ELEMENTS, "cpu", 1)
    logits = 5 * torch.randn(3, 100, generator=torch.Generator().manual_seed(0)) + 20
    supports, tokens = [list(range(100)), [70, 71, 99], [40]], torch.tensor([3, 99, 40])
    sampling = Surprisal(tokens, Supports.of(supports), 0.7, 100)
    rows = sampling.forward(lambda ids: logits[:, ids].clone())[0]
    for row, own, ids, token in zip(rows, logits, supports, tokens, strict=True):
        exact = (own[ids].double() / 0.7).log_softmax(0)
        excess, at = (exact.exp() * exact).sum() - exact, ids.index(token)
        expected = [exact[at], excess[at], (exact.exp() * excess.square()).sum()]
        assert row.tolist() == pytest.approx(list(map(float, expected)), abs=1e-4)


@pytest.mark.parametrize(("top_p", "top_k"), [(0.95, 0), (0.7, 0), (1, 5), (0.9, 8)])
def test_a_nucleus_that_rounding_moves_gives_no_bias_and_a_wrong_temperature_does(top_p, top_k):
    tokens = torch.arange(VOCABULARY).repeat(CONTEXTS)
    rows = nucleus_surprisals(POLICY.repeat_interleave(VOCABULARY, 0), tokens, 1.25, top_p, top_k)

    def means(cut, drawn):
        cut = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or VOCABULARY)(None, cut))
        probs = drawn.where(cut.isfinite(), -torch.inf).softmax(1).flatten()
        return (probs @ rows / CONTEXTS).tolist()

    _, excess, variance = means(ROUNDED / 1.25, POLICY / 1.25)
    assert (abs(excess) < 1e-4, variance > 0.02) == (True, True)
    _, excess, variance = means(POLICY / 1.25, POLICY)
    assert excess < -0.15 * variance


def test_the_metric_is_in_standard_errors():
    random = torch.Generator().manual_seed(0)
    found = [SOUND["exact"].iteration(8, 100, random).standard_errors for _ in range(400)]
    assert (fmean(found), pstdev(found)) == pytest.approx((0, 1), abs=0.15)
    assert Tally(tokens=9, episodes=1).standard_errors is None  # a grammar forced every token


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_in_large_batches_at_once_and_in_small_ones_in_time(fault):
    assert FAULTS[fault].first_alarm(16, 16_000, 10) <= 4
    assert FAULTS[fault].first_alarm(16, 250, 64) > 2


@pytest.mark.parametrize("times", [1, pytest.param(30, marks=pytest.mark.soak)])
@pytest.mark.parametrize("run", SOUND)
def test_a_sound_run_raises_no_alarm(run, times):
    for episodes, length, iterations in [(4, 2, 80), (16, 100, 80), (16, 16_000, 8)]:
        assert SOUND[run].first_alarm(episodes, length, times * iterations) is None


def test_a_late_fault_is_not_diluted_and_one_iteration_stops_nothing():
    watch, random = SamplingWatch(), torch.Generator().manual_seed(0)
    gross = SampledRun(POLICY, drawn=by_threshold(TARGET, TARGET, 0))
    assert watch.observe(gross.iteration(16, 1000, random)) == []
    assert SOUND["exact"].first_alarm(16, 1000, 70, watch=watch) is None
    assert gross.first_alarm(16, 1000, 5, watch=watch) == 2
    tally = gross.iteration(16, 1000, random)
    verdicts = [watch.observe(tally, known)[0].means_wrong_samples for known in (True, False)]
    assert verdicts == [True, False]
    assert watch.observe(replace(tally, gap=tally.tokens)) == []  # that is another model


def test_ranks_that_read_the_same_episodes_count_once():
    meter, one, other = BiasMeter(), Tally(10, 1, 4, episodes=1), Tally(20, 2, 5, episodes=1)
    total = meter.total([{0: one}, {0: one}, {1: other}, {}])
    assert (total.tokens, total.episodes, total.standard_errors) == (30, 2, 1)


@pytest.mark.parametrize("kind", ["eagle3", "none"])
def test_a_session_reads_each_new_episode_once_from_the_weights_that_sampled_it(
    qwen3, shared_engine, join, kind, monkeypatch
):
    engine = shared_engine(qwen3, reproducible=True, **{} if kind == "eagle3" else {"draft": None})
    policy, reference, seen = qwen3.load(), perturb(qwen3.load(), 0.05), []
    monkeypatch.setattr(SamplingWatch, "observe", lambda _, tally, __: seen.append(tally) or [])
    monkeypatch.setattr("specroll.trainer.sampling_bias._ALL_READ", 10**6)
    with join(engine, f"draft.kind={kind}", "rollout.temperature=1.5", policy=policy) as session:
        whole = session.rollout(PROMPTS[:2])
        (part,) = whole.take(1).split(4)
        with torch.no_grad():
            logits = policy(**part.inputs).logits
            excess = float((-part.log_probs(logits) - part.entropy(logits)).sum())
        for _ in range(2):  # the second time, the policy has learnt from them
            with session.capture(whole):
                part.forward(reference)
                part.forward(policy)
                part.log_probs(reference(**part.inputs).logits)
                perturb(policy, 0.005)
                whole.split(4)[1].forward(policy)
            session.sync()
    first, second = seen
    assert (first.episodes, first.sampled_episodes, first.tokens) == (4, 8, len(part.advantages))
    assert (first.excess, second) == (pytest.approx(excess, abs=0.01), Tally())
    rows = read_lines(session.out / "metrics.jsonl")
    assert [row.get("train/sampling_bias") for row in rows] == [first.standard_errors, None]
