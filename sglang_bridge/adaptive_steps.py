"""Chooses how many tokens to draft at each batch size, from measured throughput.

A step's cost depends on batch size and step count, and is timed in trials: consecutive steps that
try each count once, so that all see the same contexts. Its yield depends on the draft alone, and is
counted from every step.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from sglang_bridge.protocol import DecodeStats

CONFIG_KEY = "specroll_choose_by_throughput"
_FIRST_GAP, _LAST_GAP = 2, 256
"""Steps between trials. The gap doubles after each."""
_REMEMBERED_TRIALS = 7
_REMEMBERED_DRAFTS, _DRAFTS_KEPT_FOR_A_NEW_DRAFT = 2000, 8
_NOISE = 0.03
"""Among counts this close to the fastest, the highest is taken: it tells most about the draft."""


def adaptive_config(most_steps: int) -> dict[str, Any]:
    """For `--speculative-adaptive-config`. SGLang prepares each count, and ignores our key."""
    return {CONFIG_KEY: True, "1": {"candidate_steps": list(range(most_steps + 1))}}


def bucket_of(batch_size: int) -> int:
    return 1 << (batch_size - 1).bit_length()


@dataclass
class _Bucket:
    due: list[tuple[int, bool]] = field(default_factory=list)
    """The steps that the current trial has yet to run, and whether each is timed."""
    rises: bool = False
    until_trial: int = 1
    """The first step at a new size is slow, and is left out."""
    gap: int = _FIRST_GAP
    timed: dict[int, float] = field(default_factory=dict)
    trials: list[dict[int, float]] = field(default_factory=list)
    costs: dict[int, float] = field(default_factory=dict)


def _typical_costs(trials: Sequence[dict[int, float]]) -> dict[int, float]:
    """Compared within each trial, as contexts and the machine's load differ between them."""
    scales = [median(trial.values()) for trial in trials]
    return {
        steps: median(scales) * median(t[steps] / s for t, s in zip(trials, scales, strict=True))
        for steps in trials[0]
    }


class AdaptiveStepPolicy:
    """Each rank has one. They stay in step, as `agree` gives all the first rank's timings."""

    def __init__(
        self,
        candidates: Sequence[int],
        agree: Callable[[dict[int, float]], dict[int, float]],
        *,
        overlaps: bool = False,
    ) -> None:
        # Then a step's time includes the launch of the next, which must be one like it.
        self._is_timed = (True, False) if overlaps else (True,)
        self._candidates = sorted(candidates, reverse=True)
        self._agree = agree
        self._buckets: dict[int, _Bucket] = {}
        self._offered: defaultdict[int, float] = defaultdict(float)
        self._accepted: defaultdict[int, float] = defaultdict(float)
        self._spent_s = self._plain_s = 0.0

    def choose(self, batch_size: int) -> tuple[int, bool]:
        """The step count, and whether the step is to be timed."""
        bucket = self._buckets.setdefault(bucket_of(batch_size), _Bucket())
        if not (bucket.due or bucket.until_trial):
            bucket.rises = not bucket.rises  # or else a shrinking batch would favour one end
            order = sorted(self._candidates, reverse=not bucket.rises)
            bucket.due = [(steps, is_timed) for steps in order for is_timed in self._is_timed]
            bucket.until_trial = bucket.gap
            bucket.gap = min(2 * bucket.gap, _LAST_GAP)
        if bucket.due:
            return bucket.due.pop(0)
        bucket.until_trial -= 1
        rates = self._rates(bucket)
        good_enough = (1 - _NOISE) * max(rates.values(), default=0)
        return next(n for n in self._candidates if rates.get(n, 0) >= good_enough), False

    def _tokens_per_step(self, steps: int) -> float:
        tokens = reached = 1.0
        for position in range(1, steps + 1):
            # Hopeful where little is known, so that a position gets tried.
            reached *= (self._accepted[position] + 1) / (self._offered[position] + 1)
            tokens += reached
        return tokens

    def _rates(self, bucket: _Bucket) -> dict[int, float]:
        return {n: self._tokens_per_step(n) / cost for n, cost in bucket.costs.items()}

    def _count(self, steps: int, accepted: Sequence[int]) -> None:
        for count, requests in Counter(accepted).items():
            for position in range(1, min(count + 1, steps) + 1):
                self._offered[position] += requests
                self._accepted[position] += requests * (position <= count)
        self._keep_at_most(_REMEMBERED_DRAFTS)  # the traffic changes

    def _keep_at_most(self, drafts: int) -> None:
        for position, offered in self._offered.items():
            share = drafts / max(offered, drafts)
            self._offered[position] *= share
            self._accepted[position] *= share

    def note_new_draft(self) -> None:
        self._keep_at_most(_DRAFTS_KEPT_FOR_A_NEW_DRAFT)

    def record(
        self, batch_size: int, steps: int, accepted: Sequence[int], trial_s: float | None
    ) -> None:
        """`accepted` has an entry per request. `trial_s` is the time of a step in a trial."""
        bucket = self._buckets[bucket_of(batch_size)]
        self._count(steps, accepted)
        if trial_s is not None:
            bucket.timed[steps] = trial_s
        if len(bucket.timed) == len(self._candidates):
            bucket.trials = [*bucket.trials, self._agree(bucket.timed)][-_REMEMBERED_TRIALS:]
            bucket.timed = {}
            bucket.costs = _typical_costs(bucket.trials)
        if 0 in bucket.costs and accepted:
            self._spent_s += bucket.costs[steps]
            self._plain_s += bucket.costs[0] * (1 + sum(accepted) / len(accepted))

    def decode_stats(self) -> DecodeStats:
        rates = {size: self._rates(bucket) for size, bucket in sorted(self._buckets.items())}
        return DecodeStats(
            speedups={
                size: {steps: own[steps] / own[0] for steps in sorted(own)}
                for size, own in rates.items()
                if 0 in own
            },
            spent_s=self._spent_s,
            plain_s=self._plain_s,
        )
