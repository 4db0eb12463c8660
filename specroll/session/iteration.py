"""Collects the episodes and timings of a session between two syncs."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

from rollout import Trajectory
from rollout.metrics import (
    STEP_KEY,
    Metrics,
    Outcome,
    counts_by_engine,
    grammar_failures,
    outcome_metrics,
    rollout_metrics,
)
from rollout.trajectory import sequences_of
from specroll.monitor.traffic import Traffic

_TIMED = ("rollout", "draft", "sync", "checks")

Groups = list[list[Trajectory]]


def _outcomes(groups: Groups) -> list[list[Outcome]]:
    return [list(map(Outcome.of, group)) for group in groups]


@dataclass
class Iteration:
    """The episodes and timings of one RL iteration. A rollout counts where it is collected."""

    step: int
    groups: Groups = field(default_factory=list)
    concurrency: int = 0
    sampling_s: float = 0.0
    """How long its rollouts took, which is more than the wait for them if they overlap training."""
    _evaluations: dict[str, list[list[Outcome]]] = field(default_factory=dict)
    _started: float = field(default_factory=time.perf_counter)
    _seconds: Counter[str] = field(default_factory=Counter)

    def leave_out(self, seconds: float) -> None:
        self._started += seconds

    def add_time(self, phase: str, since: float) -> None:
        self._seconds.update({phase: time.perf_counter() - max(since, self._started)})

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Adds the duration of the block to the time of `phase`."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add_time(phase, started)

    @property
    def episodes(self) -> list[Trajectory]:
        return [episode for group in self.groups for episode in group]

    def traffic(self) -> Traffic:
        counts, failures = counts_by_engine(self.episodes), grammar_failures(self.episodes)
        return Traffic(counts, self.concurrency, failures, rollout_s=self.sampling_s)

    @property
    def upkeep_s(self) -> float:
        """The time so far of the draft's training and of checks."""
        return self._seconds["draft"] + self._seconds["checks"]

    def add_evaluation(self, name: str, groups: Groups) -> Metrics:
        """Adds episodes to an evaluation, and returns the metrics of these alone."""
        outcomes = _outcomes(groups)
        self._evaluations.setdefault(name, []).extend(outcomes)
        return outcome_metrics(outcomes, f"eval/{name}")

    def evaluation_metrics(self) -> Metrics:
        each = (outcome_metrics(one, f"eval/{name}") for name, one in self._evaluations.items())
        return {key: value for metrics in each for key, value in metrics.items()}

    def _staleness(self) -> float | None:
        """Returns the mean age of the sampled tokens, in weight versions."""
        spans = [span for sequence in sequences_of(self.episodes) for span in sequence.spans]
        ages = [self.step - int(span.weight_version) for span in spans]
        return fmean(ages, [span.stop - span.start for span in spans]) if spans else None

    def metrics(self) -> Metrics:
        """Returns the iteration's episode metrics and `time/` metrics."""
        # Time outside the timed phases was spent in the caller's training step.
        train_s = time.perf_counter() - self._started - self._seconds.total()
        return {
            STEP_KEY: self.step,
            **rollout_metrics(_outcomes(self.groups), self.sampling_s),
            "rollout/staleness": self._staleness(),
            **self.evaluation_metrics(),
            "time/train_s": max(0.0, train_s),
            **{f"time/{phase}_s": float(self._seconds[phase]) for phase in _TIMED},
            "time/eval_s": self._seconds.get("eval"),
        }
