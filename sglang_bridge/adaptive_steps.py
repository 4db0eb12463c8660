"""Chooses how many tokens to draft at each batch size, from measured throughput.

A decode step's cost depends on the batch size and on the number of draft steps. It is timed in
trials: consecutive decode steps that try each count once, so that all see the same contexts. The
tokens that a step yields depend on the draft alone, so they are counted in every step.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from sglang_bridge.protocol import DecodeStats

CONFIG_KEY = "specroll_choose_by_throughput"
_CANDIDATES = (0, 1, 2, 3, 5, 7, 11, 15, 23)
"""Each count costs CUDA graphs and trials, and deep ones differ little from their neighbours."""
_FIRST_GAP, _LAST_GAP = 2, 256
"""Steps between trials. The gap doubles after each."""
_REMEMBERED_TRIALS = 7
_STALL = 2
"""A step that takes more than this many times its usual cost has waited for something else."""
_REMEMBERED_DRAFTS, _DRAFTS_KEPT_FOR_A_NEW_DRAFT = 2000, 8
_NOISE = 0.03
"""Step counts whose throughput is within this share of the best count as equally fast.

The highest of them is chosen, because it measures the most draft positions.
"""


def step_counts(most_steps: int) -> list[int]:
    """Returns the numbers of draft steps that an adaptive engine chooses from."""
    return [*(steps for steps in _CANDIDATES if steps < most_steps), most_steps]


def graph_batch_sizes(most_requests: int) -> list[int]:
    """Returns the values of `--cuda-graph-bs-decode` for an adaptive engine.

    SGLang captures three graphs for each size and step count, even where the adaptive config keeps
    a count to small batches. So these are a third of its default sizes.
    """
    sizes = (1, 2, 4, 8, 12, 16, 24, *range(32, 128, 16), *range(128, most_requests, 32))
    return [*(size for size in sizes if size < most_requests), most_requests]


def adaptive_config(most_steps: int) -> dict[str, Any]:
    """Returns the JSON content of the file that `--speculative-adaptive-config` names.

    SGLang prepares each of the step counts. It ignores `CONFIG_KEY`, which turns on the plugin's
    policy.
    """
    return {CONFIG_KEY: True, "1": {"candidate_steps": step_counts(most_steps)}}


def bucket_of(batch_size: int) -> int:
    """Rounds a batch size up to a power of two. Sizes in one bucket share their timings."""
    return 1 << (batch_size - 1).bit_length()


@dataclass
class _BucketState:
    """The trial schedule and the measured step costs of one bucket of batch sizes."""

    pending: list[tuple[int, bool]] = field(default_factory=list)
    """The step counts that the current trial has yet to run, and whether each is timed."""
    ascending: bool = False
    until_trial: int = 1
    """Steps left before the next trial. The initial 1 skips the slow first step at a new size."""
    gap: int = _FIRST_GAP
    timed: dict[int, float] = field(default_factory=dict)
    trials: list[dict[int, float]] = field(default_factory=list)
    costs: dict[int, float] = field(default_factory=dict)
    plain_share: float = 1.0
    """The part of a step without drafts that an engine with no draft would also spend."""


def _typical_costs(trials: Sequence[dict[int, float]]) -> dict[int, float]:
    """Returns the median cost of each step count, in seconds.

    Costs are normalised within each trial, because contexts and machine load differ between trials.
    """
    scales = [median(trial.values()) for trial in trials]
    costs = {
        steps: median(scales) * median(t[steps] / s for t, s in zip(trials, scales, strict=True))
        for steps in trials[0]
    }
    # Drafting less is never more work, so a timing that says so caught a stall.
    return {steps: min(costs[more] for more in costs if more >= steps) for steps in costs}


class AdaptiveStepPolicy:
    """Picks the number of draft steps with the best measured throughput for each batch size.

    Each rank has an instance. All make the same choices, because `agree` replaces a rank's timings
    with those of rank 0. `overlaps` says that SGLang's overlap scheduler is on.
    """

    def __init__(
        self,
        candidates: Sequence[int],
        agree: Callable[[dict[int, float]], dict[int, float]],
        *,
        overlaps: bool = False,
    ) -> None:
        # With overlap, a step's time includes the launch of the next. So each count runs twice,
        # and only the first run is timed.
        self._is_timed = (True, False) if overlaps else (True,)
        self._candidates = sorted(candidates, reverse=True)
        self._agree = agree
        self._buckets: dict[int, _BucketState] = {}
        self._offered: defaultdict[int, float] = defaultdict(float)
        self._accepted: defaultdict[int, float] = defaultdict(float)
        self._spent_s = self._plain_s = 0.0

    def choose(self, batch_size: int) -> tuple[int, bool]:
        """Returns the step count for the next decode step, and whether to time that step."""
        bucket = self._buckets.setdefault(bucket_of(batch_size), _BucketState())
        if not (bucket.pending or bucket.until_trial):
            # In one order only, a shrinking batch would favour one end.
            bucket.ascending = not bucket.ascending
            order = sorted(self._candidates, reverse=not bucket.ascending)
            bucket.pending = [(steps, is_timed) for steps in order for is_timed in self._is_timed]
            bucket.until_trial = bucket.gap
            bucket.gap = min(2 * bucket.gap, _LAST_GAP)
        if bucket.pending:
            return bucket.pending.pop(0)
        bucket.until_trial -= 1
        rates = self._rates(bucket)
        good_enough = (1 - _NOISE) * max(rates.values(), default=0)
        return next(n for n in self._candidates if rates.get(n, 0) >= good_enough), False

    def _tokens_per_step(self, steps: int) -> float:
        tokens = reached = 1.0
        for position in range(1, steps + 1):
            # Optimistic where there is little data, so that every position gets tried.
            reached *= (self._accepted[position] + 1) / (self._offered[position] + 1)
            tokens += reached
        return tokens

    def _rates(self, bucket: _BucketState) -> dict[int, float]:
        return {n: self._tokens_per_step(n) / cost for n, cost in bucket.costs.items()}

    def _count(self, steps: int, accepted: Sequence[int]) -> None:
        for count, requests in Counter(accepted).items():
            for position in range(1, min(count + 1, steps) + 1):
                self._offered[position] += requests
                self._accepted[position] += requests * (position <= count)
        self._keep_at_most(_REMEMBERED_DRAFTS)  # old counts fade, because the traffic changes

    def _keep_at_most(self, drafts: int) -> None:
        for position, offered in self._offered.items():
            share = drafts / max(offered, drafts)
            self._offered[position] *= share
            self._accepted[position] *= share

    def on_new_draft(self) -> None:
        """Discounts the acceptance counts so far, which describe the previous draft."""
        self._keep_at_most(_DRAFTS_KEPT_FOR_A_NEW_DRAFT)

    def record(
        self,
        batch_size: int,
        steps: int,
        accepted: Sequence[int],
        seconds: float,
        *,
        is_timed: bool,
        upkeep_s: float = 0.0,
    ) -> None:
        """Records the result of one decode step, and updates the costs when a trial is complete.

        `accepted` has each request's number of accepted draft tokens. `upkeep_s` is the part of
        `seconds` that filled the draft's cache, which even a step without drafts does.
        """
        bucket = self._buckets[bucket_of(batch_size)]
        self._count(steps, accepted)
        if is_timed:
            bucket.timed[steps] = seconds
            if not steps and upkeep_s < seconds:  # under overlap, the clocks can disagree
                bucket.plain_share = 1 - upkeep_s / seconds
        if len(bucket.timed) == len(self._candidates):
            bucket.trials = [*bucket.trials, self._agree(bucket.timed)][-_REMEMBERED_TRIALS:]
            bucket.timed = {}
            bucket.costs = _typical_costs(bucket.trials)
        if 0 in bucket.costs and accepted:
            # Trials give only the ratio, since contexts and machine load have changed since.
            spent_s = min(seconds, _STALL * bucket.costs[steps])
            plain_step_s = spent_s * bucket.plain_share * bucket.costs[0] / bucket.costs[steps]
            self._spent_s += spent_s
            self._plain_s += plain_step_s * (1 + sum(accepted) / len(accepted))

    def decode_stats(self) -> DecodeStats:
        """Returns the estimated speed-ups and decode times, for the handshake."""
        rates = {size: self._rates(bucket) for size, bucket in sorted(self._buckets.items())}
        return DecodeStats(
            speedups={
                size: {steps: by_steps[steps] / by_steps[0] for steps in sorted(by_steps)}
                for size, by_steps in rates.items()
                if 0 in by_steps
            },
            spent_s=self._spent_s,
            plain_s=self._plain_s,
        )
