"""Chooses how many tokens to draft in each decode step, from measured throughput.

A step's time has two parts. What drafting adds depends on the batch size and the depth, and is
timed in rare trials. The rest grows with the contexts, whatever the depth, and is read off the
latest steps. The tokens that a step yields depend on the draft alone, and are counted in each.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from sglang_bridge.step_costs import MeasuredCosts, Timing, bucket_of

CONFIG_KEY = "specroll_choose_by_throughput"
DEFAULT_DEPTH = 7
"""The most steps, unless a user says. benchmarks/gpu_rollout.py compares depths and graphs."""
FIXING_THE_STEPS = ("enable_two_batch_overlap", "enable_pdmux", "enable_multi_layer_eagle")
"""SGLang's settings under which the depth cannot change."""
_CANDIDATES = {"cpu": (0, 1, 2, 3, 5, 7, 11, 15, 23), "cuda": (0, 1, 3, 7, 15)}
"""On a GPU each count takes memory for its graphs, and those in between gain under 1%."""
_LONGEST_RUN = 16
"""The most steps between two decisions, at each of which an engine's ranks exchange a message."""
_EARLY_TRIALS, _LEAST_GAP = 3, 4
_FIRST_SHARE, _LAST_SHARE, _HALVING_TRIALS = 0.012, 0.005, 16
"""The share of decoding time that trials may lose. It falls as their results add up."""
_FADING, _DRAFTS_KEPT_FOR_A_NEW_DRAFT, _PRIOR_DRAFTS = 1 - 1 / 192, 8, 2
_NEARLY = 0.9
_LEAST_GAIN = 0.02
"""The gain in throughput for which a deeper chain is chosen.

It mostly speeds up the requests that are easy to guess, and a rollout waits for the others.
"""


def step_counts(most_steps: int, device: str = "cuda") -> list[int]:
    """Returns the numbers of draft steps that an adaptive engine chooses from."""
    return [*(steps for steps in _CANDIDATES[device] if steps < most_steps), most_steps]


def graph_batch_sizes(most_requests: int) -> list[int]:
    """Returns the values of `--cuda-graph-bs-decode` for an adaptive engine.

    SGLang captures three graphs for each size and step count, even where the adaptive config keeps
    a count to small batches. So these are a third of its default sizes.
    """
    sizes = (1, 2, 4, 8, 12, 16, 24, *range(32, 128, 16), *range(128, most_requests, 32))
    return [*(size for size in sizes if size < most_requests), most_requests]


def adaptive_config(most_steps: int, device: str = "cuda") -> dict[str, Any]:
    """Returns the JSON content of the file that `--speculative-adaptive-config` names.

    SGLang prepares each of the step counts. It ignores `CONFIG_KEY`, which turns on the plugin's
    policy.
    """
    return {CONFIG_KEY: True, "1": {"candidate_steps": step_counts(most_steps, device)}}


class Choice(NamedTuple):
    """The depth of one decode step."""

    batch_size: int
    steps: int
    trial_size: int = 0
    """If the step is timed for a trial, how many of that trial's steps are."""


@dataclass
class Observed:
    """What one rank has seen since the last decision."""

    timings: list[tuple[Timing, int]] = field(default_factory=list)
    """Each comes with its `Choice.trial_size`."""
    outcomes: Counter[tuple[int, int]] = field(default_factory=Counter)
    """The requests' steps, by how many tokens they drafted and how many of them were accepted."""
    has_new_draft: bool = False


class _Acceptance:
    """Counts how often each draft position is accepted once it is reached."""

    def __init__(self, most_steps: int) -> None:
        self._offered, self._accepted = [0.0] * most_steps, [0.0] * most_steps

    def count(self, outcomes: Counter[tuple[int, int]]) -> None:
        for (steps, accepted), requests in outcomes.items():
            for position in range(min(accepted + 1, steps)):
                self._offered[position] += requests
                self._accepted[position] += requests * (position < accepted)

    def fade(self, share: float, most: float) -> None:
        """Keeps a share of the counts, and at most `most` drafts of each position."""
        for position, offered in enumerate(self._offered):
            kept = min(share, most / offered) if offered else 0.0
            self._offered[position] *= kept
            self._accepted[position] *= kept

    def tokens(self) -> list[float]:
        """Returns the tokens that a request gets from a step, by depth."""
        tokens, reached, rate = [1.0], 1.0, 0.5
        for offered, accepted in zip(self._offered, self._accepted, strict=True):
            # A position that is seldom reached is taken to be like the one before.
            rate = (accepted + _PRIOR_DRAFTS * rate) / (offered + _PRIOR_DRAFTS)
            reached *= rate
            tokens.append(tokens[-1] + reached)
        return tokens


class AdaptiveStepPolicy:
    """Picks the number of draft steps with the best measured throughput.

    Each rank has an instance, and all are given the same batch sizes. They make the same choices,
    because they learn only from what `gather` returns: every rank's value, in rank order.
    `overlaps` says that SGLang's overlap scheduler is on.
    """

    def __init__(
        self,
        candidates: Sequence[int],
        gather: Callable[[Observed], Sequence[Observed]] | None = None,
        *,
        overlaps: bool = False,
    ) -> None:
        self._candidates = sorted(candidates)
        self._gather, self._overlaps = gather, overlaps
        self.costs = MeasuredCosts()
        self._acceptance = _Acceptance(self._candidates[-1])
        self._observed = Observed()
        self._plan: deque[tuple[int, int]] = deque()
        self._run = Choice(0, 0)
        """The latest decision that was no trial."""
        self._run_length, self._is_in_trial = 1, False
        self._trial: list[Timing] = []
        self._trials = self._since_trial = 0
        self._credit_s: defaultdict[int, float] = defaultdict(float)
        """By bucket, or the cheap trials of small batches would leave none for large ones."""
        self.nearly_pays = True
        """Whether drafting is at least nearly as fast as not to, at the latest decision."""

    def choose(self, batch_size: int) -> Choice:
        """Returns the depth of the next decode step."""
        is_similar = self._run.batch_size < 1.5 * batch_size < 2 * self._run.batch_size
        if not (self._plan and (is_similar or self._is_in_trial)):
            self._learn()
            self._plan = deque(self._decide(batch_size))
        self._since_trial += 1
        return Choice(batch_size, *self._plan.popleft())

    def record(
        self, choice: Choice, accepted: Iterable[int], seconds: float, draft_s: float = 0.0
    ) -> None:
        """Notes a step's time, and each request's number of accepted draft tokens.

        `draft_s` is the draft's part of `seconds`.
        """
        timing = Timing(choice.batch_size, choice.steps, seconds, draft_s)
        self._observed.timings.append((timing, choice.trial_size))
        for count, requests in Counter(accepted).items():
            self._observed.outcomes[choice.steps, count] += requests

    def _learn(self) -> None:
        own, self._observed = self._observed, Observed()
        ranks = self._gather(own) if self._gather else [own]
        share = max(_LAST_SHARE, _FIRST_SHARE / (1 + self._trials / _HALVING_TRIALS))
        kept = 1.0
        for timing, trial_size in ranks[0].timings:
            if trial_size:
                self._trial.append(timing)
                if len(self._trial) == trial_size:
                    self.costs.add_trial(self._trial)
                    self._trial = []
            self._credit_s[bucket_of(timing.batch_size)] += share * self.costs.add_step(timing)
            kept *= _FADING  # not a power, whose last digit can differ between the ranks' hosts
        has_new_draft = any(rank.has_new_draft for rank in ranks)
        self._acceptance.fade(kept, _DRAFTS_KEPT_FOR_A_NEW_DRAFT if has_new_draft else inf)
        for rank in ranks:
            self._acceptance.count(rank.outcomes)

    def _rates(self, batch_size: int) -> dict[int, float]:
        tokens = self._acceptance.tokens()
        return {n: tokens[n] / self.costs.seconds(batch_size, n) for n in self._candidates}

    def _decide(self, batch_size: int) -> list[tuple[int, int]]:
        """Returns the next steps' depths, each with its `Choice.trial_size`."""
        self._is_in_trial, lowest = False, self._candidates[0]
        if not self.costs.is_known:
            best = self._candidates[:3][-1]
            if self._since_trial > 1 and not self._trial:  # an engine's first step is slow
                return self._start_trial([best, lowest, self._candidates[:2][-1]])
            return [(best, 0)]
        rates = self._rates(batch_size)
        good_enough = (1 - _LEAST_GAIN) * max(rates.values())
        best = min(steps for steps, rate in rates.items() if rate >= good_enough)
        others = [steps for steps in self._candidates if steps not in (best, lowest)]
        self.nearly_pays = bool(best) or any(rates[n] >= _NEARLY * rates[0] for n in others)

        # Trials alternate between the two neighbours. All have the lowest depth, to compare with.
        below, above = [n for n in others if n < best][-1:], [n for n in others if n > best][:1]
        trial = [best, lowest, *((above or below) if self._trials % 2 else (below or above))]
        lost_s = (1 + self._overlaps) * sum(
            self.costs.seconds(batch_size, n) * max(0, 1 - rates[n] / rates[best]) for n in trial
        )
        is_needed = self._trials < _EARLY_TRIALS or not self.costs.has_tried(batch_size, best)
        bucket = bucket_of(batch_size)
        if self._since_trial > len(trial) * (1 + self._overlaps) + _LEAST_GAP and (
            is_needed or self._credit_s[bucket] >= lost_s
        ):
            self._credit_s[bucket] = min(0.0, self._credit_s[bucket] - lost_s)
            return self._start_trial(trial)
        is_settled = best == self._run.steps
        self._run_length = min(2 * self._run_length, _LONGEST_RUN) if is_settled else 1
        self._run = Choice(batch_size, best)
        return [(best, 0)] * self._run_length

    def _start_trial(self, depths: list[int]) -> list[tuple[int, int]]:
        depths = list(dict.fromkeys(depths))
        self._trials += 1
        self._is_in_trial, self._since_trial = True, 0
        if self._trials // 2 % 2:  # in one order only, a shrinking batch would favour one end
            depths.reverse()
        # With overlap, a step's time includes the launch of the next, which must then be its like.
        sizes = (len(depths), 0) if self._overlaps else (len(depths),)
        return [(steps, size) for steps in depths for size in sizes]

    def on_new_draft(self) -> None:
        """Discounts the acceptance counts so far, which describe the previous draft."""
        self._observed.outcomes.clear()
        self._observed.has_new_draft = True

    def speedups(self) -> dict[int, dict[int, float]]:
        """Returns each depth's throughput relative to depth 0, by bucket of batch sizes."""
        rates = {size: self._rates(size) for size in self.costs.buckets}
        return {
            size: {steps: rate / by_steps[0] for steps, rate in by_steps.items()}
            for size, by_steps in rates.items()
            if 0 in by_steps
        }
