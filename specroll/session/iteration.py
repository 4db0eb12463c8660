"""Collects the episodes and timings of a session between two syncs."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rollout import Trajectory
from rollout.metrics import STEP_KEY, Metrics, counts_by_engine, episode_metrics, grammar_failures
from specroll.monitor.monitor import Traffic

_TIMED = ("rollout", "draft", "sync", "checks")


@dataclass
class Iteration:
    """The episodes and timings of one RL iteration."""

    step: int
    episodes: list[Trajectory] = field(default_factory=list)
    concurrency: int = 0
    _started: float = field(default_factory=time.perf_counter)
    _seconds: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Adds the duration of the block to the time of `phase`."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds.update({phase: time.perf_counter() - started})

    @property
    def rollout_s(self) -> float:
        return self._seconds["rollout"]

    def traffic(self) -> Traffic:
        counts, failures = counts_by_engine(self.episodes), grammar_failures(self.episodes)
        return Traffic(counts, self.concurrency, failures, rollout_s=self.rollout_s)

    def metrics(self) -> Metrics:
        """Returns the iteration's episode metrics and `time/` metrics."""
        # Time outside the timed phases was spent in the caller's training step.
        train_s = time.perf_counter() - self._started - self._seconds.total()
        return {
            STEP_KEY: self.step,
            **episode_metrics(self.episodes, self.rollout_s),
            "time/train_s": train_s,
            **{f"time/{phase}_s": float(self._seconds[phase]) for phase in _TIMED},
        }
