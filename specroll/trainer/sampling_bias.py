"""Sums up how far sampled tokens' surprisal is from the policy's entropy."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from rollout import Trajectory

_ALL_READ = 256
_LARGEST_RATIO = 4.0
_LEAST_VARIANCE = 1e-3


def stride_for(tokens: int) -> int:
    """Returns the distance between the positions that are read, in a batch of so many tokens.

    A batch of 4,000 tokens has 1,000 read, and one of a million has 16,000.
    """
    return max(1, math.ceil(math.sqrt(tokens / _ALL_READ)))


@dataclass(frozen=True)
class Tally:
    """Sums over the tokens that were read, and counts of their episodes."""

    tokens: float = 0.0
    excess: float = 0.0
    """Surprisal less entropy, in nats."""
    variance: float = 0.0
    """That of `excess`. A third is from the observed squares, so one rare token is no evidence."""
    gap: float = 0.0
    """The absolute differences from the engines' log-probs."""
    lost_mass: float = 0.0
    """Estimates the probability of tokens that the older weights would hardly have sampled."""
    episodes: float = 0.0
    episodes_worth: float = 0.0
    """Each episode counts as the share of its tokens that was read."""
    sampled_episodes: float = 0.0
    """With those that failed, or that a filter kept from the trainer."""

    def __add__(self, other: "Tally") -> "Tally":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Tally(*(own + theirs for own, theirs in pairs))

    @property
    def standard_errors(self) -> float | None:
        """The excess in standard errors, or None if no token was left to chance."""
        is_measured = self.variance > _LEAST_VARIANCE and all(map(math.isfinite, astuple(self)))
        return self.excess / math.sqrt(self.variance) if is_measured else None


def tallies(
    rows: Tensor, engines: Tensor, is_current: Tensor, index: Tensor, episodes: int, stride: int
) -> list[Tally]:
    """Returns each episode's tally, from its tokens' rows of `Surprisal` and engine log-probs.

    Tokens of other weights get an importance weight, so that the policy's progress is no bias.
    """
    log_probs, excess, variance = rows.unbind(1)
    gaps = log_probs - engines
    ratio = gaps.exp().clamp(max=_LARGEST_RATIO).masked_fill(is_current, 1)
    excess = ratio * excess
    # With this variance, the tails are at most a normal distribution's (Delyon, 2009).
    variance = (excess.square() + 2 * variance) / 3
    values = torch.stack([torch.ones_like(gaps), excess, variance, gaps.abs(), 1 - ratio], 1)
    sums = values.new_zeros(episodes, values.shape[1]).index_add_(0, index, values).tolist()
    return [Tally(*own) + Tally(episodes=1, episodes_worth=1 / stride) for own in sums]


def _keep_closer(kept: dict[int, Tally], new: Iterable[tuple[int, Tally]]) -> None:
    """Of an episode's tallies, the one that is closer to the engines is the policy's."""
    for number, tally in new:
        old = kept.get(number)
        if old is None or tally.gap * old.tokens < old.gap * tally.tokens:
            kept[number] = tally


class BiasMeter:
    """Keeps one tally for each episode that was collected since the last sync.

    An older episode may have been trained on, which would have made its tokens likelier.
    """

    def __init__(self) -> None:
        self._numbers: dict[Trajectory, int] = {}
        self._tallies: dict[int, Tally] = {}
        self.stride = 1

    def expect(self, episodes: Sequence[Trajectory]) -> None:
        """Takes a whole rollout, with the episodes that failed and those of other ranks."""
        for episode in episodes:
            self._numbers.setdefault(episode, len(self._numbers))
        self.stride = stride_for(sum(sum(episode.loss_mask) for episode in self._numbers))

    def positions(self, episodes: Sequence[Trajectory], step: int) -> slice:
        """Returns which of their sampled tokens to read. No position is favoured over time."""
        return slice((self._numbers.get(episodes[0], 0) + step) % self.stride, None, self.stride)

    def note(self, episodes: Sequence[Trajectory], found: Sequence[Tally]) -> None:
        each = zip(episodes, found, strict=True)
        _keep_closer(self._tallies, ((self._numbers[e], t) for e, t in each if e in self._numbers))

    def own_tallies(self) -> dict[int, Tally]:
        return self._tallies

    def total(self, ranks: Iterable[Mapping[int, Tally]]) -> Tally:
        """Sums up all ranks' `own_tallies`. Tensor-parallel ranks have read the same episodes."""
        merged: dict[int, Tally] = {}
        for own in ranks:
            _keep_closer(merged, own.items())
        return sum(merged.values(), Tally(sampled_episodes=len(self._numbers)))

    def clear(self) -> None:
        self._numbers, self._tallies = {}, {}
