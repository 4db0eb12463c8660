"""Simulates what the check of sampling sees of a run, without an engine."""

from functools import cached_property

import torch

from specroll.monitor.sampling import SamplingWatch
from specroll.trainer.sampling_bias import Tally, stride_for, tallies
from specroll_core.surprisal import surprisals

CONTEXTS, VOCABULARY = 256, 48


def noise(seed):
    return torch.randn(CONTEXTS, VOCABULARY, generator=torch.Generator().manual_seed(seed))


def language(sharpness=1.0):
    """Logits with a long tail. As in text, some contexts are open and some all but certain."""
    slopes = torch.linspace(1.2, 5, CONTEXTS)[:, None] * sharpness
    return -slopes * torch.arange(1, VOCABULARY + 1).log() + 0.3 * noise(0)


def by_rejection(target, proposal, reported):
    """What rejection sampling emits, if it takes the `proposal` for the `reported` one."""
    accepted = proposal * (target / reported).clamp(max=1)
    residual = (target - reported).clamp(min=0)
    return accepted + (1 - accepted.sum(1, True)) * residual / residual.sum(1, True)


def by_threshold(target, proposal, threshold):
    """What is emitted, if the draft's best token is accepted wherever it is this likely."""
    best = proposal.argmax(1, True)
    forced = torch.zeros_like(target).scatter_(1, best, 1)
    return forced.where(target.gather(1, best) >= threshold, target)


class SampledRun:
    """The engine reports the distribution of `engine`, and draws from that or from `drawn`.

    `keep` takes each episode's summed excess of surprisal, and returns those that are trained on.
    """

    def __init__(self, trainer, engine=None, drawn=None, *, is_current=True, keep=None):
        self.trainer, self.is_current, self.keep = trainer, is_current, keep
        self.reported = (trainer if engine is None else engine).log_softmax(1)
        self.drawn = self.reported.exp() if drawn is None else drawn

    @cached_property
    def rows(self):
        tokens = torch.arange(VOCABULARY).repeat(CONTEXTS)
        return surprisals(self.trainer.repeat_interleave(VOCABULARY, 0), tokens, 1.0)

    def iteration(self, episodes, length, random):
        totals = self.drawn.double().flatten().cumsum(0)
        points = torch.rand(episodes, length, generator=random, dtype=torch.float64) * totals[-1]
        cells, stride = torch.searchsorted(totals, points), stride_for(episodes * length)
        if self.keep:
            cells = cells[self.keep(self.rows[:, 1][cells].sum(1))]
        read = cells.flatten()[::stride]
        index = torch.arange(len(cells)).repeat_interleave(length)[::stride]
        is_current = torch.full(read.shape, self.is_current)
        engines = self.reported.flatten()[read]
        each = tallies(self.rows[read], engines, is_current, index, len(cells), stride)
        return sum(each, Tally(sampled_episodes=episodes))

    def first_alarm(self, episodes, length, iterations, seed=0, watch=None):
        """Returns the number of iterations until the alarm, or None."""
        watch, random = watch or SamplingWatch(), torch.Generator().manual_seed(seed)
        for number in range(1, iterations + 1):
            if watch.observe(self.iteration(episodes, length, random)):
                return number
        return None
