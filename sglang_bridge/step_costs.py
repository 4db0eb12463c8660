"""Learns what a decode step costs at each depth, from trials of a few consecutive steps.

An engine's ranks must get the very same figures, so this uses only correctly rounded arithmetic.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

_REMEMBERED_TRIALS, _REMEMBERED_STEPS = 9, 5
_STALL = 2
"""A step that takes more than this many times its usual cost has waited for something else."""
_SIMILAR_SIZES, _SURPRISE = 1.3, 1.5


class Timing(NamedTuple):
    """The time of one decode step, and the draft's part of it."""

    batch_size: int
    steps: int
    seconds: float
    draft_s: float = 0.0


def bucket_of(batch_size: int) -> int:
    """Rounds a batch size up to a power of two."""
    return 1 << (batch_size - 1).bit_length()


def _likeness(one: int, other: int) -> float:
    ratio = min(one, other) / max(one, other)
    return ratio * ratio * ratio


def _weighted_median(pairs: list[tuple[float, float]]) -> float:
    pairs.sort()
    sums = list(accumulate(weight for _, weight in pairs))
    return next(
        value for (value, _), so_far in zip(pairs, sums, strict=True) if 2 * so_far >= sums[-1]
    )


class MeasuredCosts:
    """The seconds of a step by batch size and depth, at the present lengths of context."""

    def __init__(self) -> None:
        self._trials: defaultdict[int, deque[list[Timing]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_TRIALS)
        )
        """By bucket. They have each other depth's times above the lowest's."""
        self._lowest = 0
        self._base_s: defaultdict[int, deque[float]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_STEPS)
        )
        """By bucket, what the latest steps would have taken at the lowest depth."""
        self._added_s: dict[tuple[int, int], float] = {}
        self._doubted: set[int] = set()
        """Buckets whose last trial was dropped, as it may have caught a stall. The next is not."""

    @property
    def is_known(self) -> bool:
        return bool(self._base_s)

    @property
    def buckets(self) -> list[int]:
        return sorted(self._base_s)

    def has_tried(self, batch_size: int, steps: int) -> bool:
        """Returns whether a trial of such a batch went about that deep."""
        bucket = bucket_of(batch_size)
        trials = () if bucket in self._doubted else self._trials.get(bucket, ())
        return any(1.5 * one.steps >= steps for trial in trials for one in trial)

    def add_trial(self, timings: Sequence[Timing]) -> None:
        """Takes one step of each of a few depths, among them the lowest."""
        sizes = [timing.batch_size for timing in timings]
        if max(sizes) > _SIMILAR_SIZES * min(sizes):
            return
        lowest = min(timings, key=lambda timing: timing.steps)
        bucket = bucket_of(lowest.batch_size)
        if self.is_known and bucket not in self._doubted:
            ratios = [one.seconds / self.seconds(one.batch_size, one.steps) for one in timings]
            is_guess = not self.has_tried(lowest.batch_size, max(one.steps for one in timings))
            if max(ratios) > _SURPRISE * (1 + is_guess) * min(ratios):
                self._doubted.add(bucket)
                return
        self._doubted.discard(bucket)
        # Drafting less is never more work, so a timing that says so caught a stall.
        base_s = min(timing.seconds for timing in timings)
        trial = []
        for one in timings:
            added_s = min(one.seconds, _STALL * (1 + one.steps) * base_s) - base_s
            draft_s = min(max(0.0, one.draft_s - lowest.draft_s), added_s)
            if one is not lowest:
                trial.append(one._replace(seconds=added_s, draft_s=draft_s))
        self._trials[bucket].append(trial)
        self._lowest, self._added_s = lowest.steps, {}

    def add_step(self, timing: Timing) -> float:
        """Takes any step, and returns what such a step usually costs."""
        if not self._trials:
            return 0.0
        base_s = timing.seconds - self._added(timing.batch_size, timing.steps)
        least_s = timing.seconds / (_STALL * (1 + timing.steps))
        self._base_s[bucket_of(timing.batch_size)].append(max(base_s, least_s))
        return self.seconds(timing.batch_size, timing.steps)

    def _added(self, batch_size: int, steps: int) -> float:
        """Returns what a depth adds to the lowest."""
        if steps == self._lowest:
            return 0.0
        dropped = max(0, batch_size.bit_length() - 3)  # sizes within a fifth share a result
        size = batch_size >> dropped << dropped | (1 << dropped) // 2
        if (size, steps) not in self._added_s:
            estimates = []
            for one in (one for each in self._trials.values() for trial in each for one in trial):
                depths = steps - self._lowest, one.steps - self._lowest
                # The draft's passes cost the same in any batch, and rows grow with it.
                seconds = one.draft_s + (one.seconds - one.draft_s) * size / one.batch_size
                weight = _likeness(size, one.batch_size) * _likeness(*depths)
                estimates.append((seconds * depths[0] / depths[1], weight))
            self._added_s[size, steps] = _weighted_median(estimates)
        return self._added_s[size, steps]

    def seconds(self, batch_size: int, steps: int) -> float:
        """Returns what a step would take now. The costs must be known."""
        bucket = bucket_of(batch_size)
        if bucket not in self._base_s:
            bucket = max(self._base_s, key=lambda other: _likeness(other, batch_size))
        return median(self._base_s[bucket]) + self._added(batch_size, steps)
