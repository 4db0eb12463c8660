"""The noise of coupled sampling: its distribution, its independence, and its kernel."""

import os
import subprocess
import sys

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare, kstest

from draft.accept import COUPLED
from sglang_bridge import noise
from sglang_bridge.noise import Noise, keys_for, truncated

SIDE = 96


def noise_of(seeds, position=0):
    return Noise(keys_for(seeds, torch.tensor(position)), torch.zeros(len(seeds), dtype=torch.bool))


def cube(keys_for=keys_for):
    """Uniform numbers, as [seeds, positions, tokens] for the first few of each."""
    steps = torch.arange(SIDE)
    keys = keys_for(steps[:, None], steps).flatten()
    draws = Noise(keys, torch.zeros(len(keys), dtype=torch.bool)).draws(steps)
    return (-draws).exp().view(SIDE, SIDE, SIDE)


def independence(uniform):
    """The lowest p-value of cells against their neighbours, along axes and diagonals."""
    bins, p_values = (uniform * 16).long().clamp(max=15), []
    for shift in [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 2), (1, -1, 0), (1, 0, -1), (0, 1, -1)]:
        pairs = 16 * bins + bins.roll(shift, (0, 1, 2))
        p_values.append(chi2_contingency(pairs.flatten().bincount(minlength=256).view(16, 16))[1])
    return min(p_values)


def test_it_is_exponential_and_independent_across_seeds_positions_and_tokens():
    assert kstest(cube().flatten(), "uniform").pvalue > 0.001
    assert independence(cube()) > 0.001


def test_weak_hashes_fail_that_test(monkeypatch):
    assert independence(cube(lambda seeds, positions: noise.mixed(seeds + positions))) < 1e-9
    monkeypatch.setattr(noise, "_stir", lambda bits, shift, factor: bits * factor)
    assert independence(cube()) < 1e-9


def test_every_draw_is_finite_and_positive_and_the_smallest_are_precise():
    bits = torch.cat(
        [torch.arange(-300, 300), 2**31 - 1 - torch.arange(300), 3 ** torch.arange(20)]
    )
    bits = torch.cat([bits, ~bits])
    draws = noise._exponential(bits.int())
    assert 0 < draws.min() < draws.max() < 17
    is_small = (bits != 0) & (bits.abs() < 2**30)
    wanted = -torch.log1p(-bits.abs().double() / 2**31)
    torch.testing.assert_close(draws[is_small], wanted[is_small].float(), rtol=1e-6, atol=0)


def test_the_noise_of_a_seed_never_changes():
    tokens = noise_of(torch.tensor([0, 1, -(2**63)]), 5).pick(torch.ones(3, 150_000))
    assert tokens.tolist() == [
        121777,
        84251,
        107288,
    ]


def test_the_best_token_is_a_sample_and_a_long_tail_gets_its_share():
    probs = torch.cat([torch.tensor([0.5, 0.0, 0.3, 0.1]), torch.full((2000,), 0.1 / 2000)])
    tokens = noise_of(torch.arange(10_000)).pick(probs.expand(10_000, -1))
    counts = tokens.clamp(max=4).bincount()
    assert counts[1] == 0
    assert chisquare(counts[[0, 2, 3, 4]], [5000, 3000, 1000, 1000]).pvalue > 0.001


def test_the_rule_predicts_how_often_a_draft_and_its_target_agree():
    torch.manual_seed(0)
    policy, proposal = torch.randn(2, 1, 8).softmax(-1).expand(-1, 8000, -1)
    proposal = proposal * (torch.arange(8) > 0) / proposal[0, 1:].sum()
    shared = noise_of(torch.arange(8000))
    sampled = shared.pick(policy)
    agreement = float((shared.pick(proposal) == sampled).float().mean())
    chance = float(COUPLED.chances(proposal, policy, sampled).mean())
    assert chance == pytest.approx(agreement, abs=0.015)
    assert chance < float(torch.minimum(policy, proposal)[0].sum()) - 0.03  # rejection's


def test_each_row_is_truncated_by_its_own_limits():
    probs = torch.tensor([0.1, 0.4, 0.2, 0.3]).expand(5, -1)
    limits = torch.tensor([[4, 1, 0], [1, 1, 0], [4, 0.5, 0], [4, 1, 0.45], [2, 0.9, 0]])
    kept = [[1, 1, 1, 1], [0, 1, 0, 0], [0, 1, 0, 1], [0, 1, 1, 1], [0, 1, 0, 1]]
    assert truncated(probs, limits, 2**30).equal(probs * torch.tensor(kept))


def test_the_kernel_equals_plain_torch_under_tritons_interpreter():
    command = [sys.executable, "-c", "from tests.gpu import kernel; kernel.compare('cpu', 5000)"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
