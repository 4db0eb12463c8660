"""An iteration's episodes, in the form that a training loop needs."""

import copy
from bisect import insort
from collections.abc import Callable, Sequence
from itertools import pairwise
from math import inf
from statistics import fmean, stdev
from weakref import WeakSet

from rollout import RolloutError, Trajectory
from rollout.trajectory import sequences_of
from specroll.trainer.gaps import GapMeter
from specroll.trainer.packing import BatchPacker
from specroll.trainer.part import Part

Group = list[Trajectory]


def _not_failed(group: Group) -> Group:
    return [episode for episode in group if episode.error is None]


def _group_advantages(group: Sequence[Trajectory]) -> list[float]:
    rewards = [episode.reward for episode in group if episode.reward is not None]
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]


def _edges(lengths: Sequence[int], size: int | None, max_tokens: int | None) -> list[int]:
    """Returns where each part starts, and where the last one ends."""
    edges, longest = [0], 0
    for index, length in enumerate(lengths):
        count, longest = index + 1 - edges[-1], max(longest, length)
        if count > 1 and (count > (size or inf) or count * longest > (max_tokens or inf)):
            edges.append(index)
            longest = length
    return [*edges, len(lengths)]


class Batch:
    """One data-parallel rank's share of a rollout. `Session.rollout` returns it.

    Attributes:
        groups: The episodes that did not fail, grouped by prompt. Empty groups are left out.
        failed: The episodes that failed, which are not trained on.
    """

    def __init__(
        self,
        groups: list[list[Trajectory]],
        packer: BatchPacker,
        temperature: float,
        rank: int = 0,
        ranks: int = 1,
        *,
        meter: GapMeter | None = None,
        related: "WeakSet[Batch] | None" = None,
    ) -> None:
        """Takes the share of data-parallel rank `rank` from all ranks' `groups`.

        It joins `related`, the batches of its session, so that `capture` knows its parts.
        """
        self._packer, self._temperature, self._meter = packer, temperature, meter
        self._rank, self._ranks = rank, ranks
        self._related = WeakSet() if related is None else related
        self._take_share(groups)
        if len(self._sound) < ranks:
            raise RolloutError("Too many episodes failed to give each data-parallel rank one.")

    def _take_share(self, groups: list[Group]) -> None:
        self._all = sorted(groups, key=lambda group: not _not_failed(group))
        own = self._all[self._rank :: self._ranks]
        self.groups = list(filter(None, map(_not_failed, own)))
        self.failed = [episode for group in own for episode in group if episode.error]
        self._parts: list[Part] = []
        self._capture_s = 0.0
        self._related.add(self)

    def _with(self, groups: list[Group]) -> "Batch":
        batch = copy.copy(self)
        batch._take_share(groups)
        return batch

    @property
    def _sound(self) -> list[Group]:
        """The `groups` of all ranks. A lone rank's script may have changed its own."""
        return self.groups if self._ranks == 1 else list(filter(None, map(_not_failed, self._all)))

    @property
    def total_groups(self) -> int:
        """The number of `groups` on all data-parallel ranks together."""
        return len(self._sound)

    def filter(self, keep: Callable[[list[Trajectory]], object]) -> "Batch":
        """Returns a new batch of the groups to `keep`. It may be empty, and has none `failed`.

        Every rank judges all ranks' groups, so `keep` must say the same on each. They are then
        shared out anew.
        """
        return self._with([group for group in self._sound if keep(group)])

    def take(self, count: int) -> "Batch":
        """Returns a new batch with the first `count` of all ranks' groups, or as many as exist."""
        return self._with(self._sound[: max(0, count)])

    def __add__(self, other: "Batch") -> "Batch":
        """Returns a new batch with the groups of two batches of one session."""
        if not isinstance(other, Batch):
            return NotImplemented
        joined = self._with(self._sound + other._sound)
        joined.failed = self.failed + other.failed
        return joined

    @property
    def trajectories(self) -> list[Trajectory]:
        """The episodes of all groups, in order. An agent's are followed by their `branches`."""
        return sequences_of(episode for group in self.groups for episode in group)

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that the policy sampled in `trajectories`."""
        return sum(sum(episode.loss_mask) for episode in self.trajectories)

    def split(self, size: int | None = None, *, max_tokens: int | None = None) -> list[Part]:
        """Splits the episodes into micro-batches, with rewards standardised within each group.

        Args:
            size: The most episodes in a part.
            max_tokens: The most tokens in a part, with padding. A longer episode goes alone.

        Returns:
            The parts, which cover `trajectories` in order. Every rank gets the same number, so a
            part can be larger than asked if another rank has very few episodes. An empty batch has
            no parts.

        Raises:
            ValueError: No limit is given, one is less than 1, or only some ranks have a group.
        """
        if size is not None and size < 1:
            raise ValueError(f"A part needs at least one episode, not {size}.")
        if (max_tokens is None and size is None) or (max_tokens is not None and max_tokens < 1):
            raise ValueError("Give a `size`, a positive `max_tokens`, or both.")
        episodes = self.trajectories
        advantages = [
            value
            for group in self.groups
            for episode, value in zip(group, _group_advantages(group), strict=False)
            for _ in episode.sequences
        ]
        if not (groups := self._sound):
            return []
        shares = [groups[rank :: self._ranks] for rank in range(self._ranks)]
        lengths = [[len(s.tokens) for g in share for s in sequences_of(g)] for share in shares]
        # Ranks that made unequal numbers of passes would hang.
        count = min(
            max(len(_edges(own, size, max_tokens)) for own in lengths) - 1, *map(len, lengths)
        )
        if not 0 < count <= len(episodes):
            raise ValueError(
                f"The batch has too few groups for each of {self._ranks} data-parallel ranks to "
                "train on one. Add more, until `total_groups` is at least that number."
            )
        edges = _edges([len(episode.tokens) for episode in episodes], size, max_tokens)
        if len(edges) - 1 > count:
            edges = [len(episodes) * number // count for number in range(count + 1)]
        while len(edges) - 1 < count:
            insort(edges, sum(max(pairwise(edges), key=lambda part: part[1] - part[0])) // 2)
        parts = [
            Part(
                episodes[start:stop],
                advantages[start:stop],
                self._packer,
                self._temperature,
                self._meter,
            )
            for start, stop in pairwise(edges)
        ]
        self._parts += parts
        return parts
