"""What a session collects between two syncs."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

from rollout import Trajectory
from rollout.errors import ConstraintError
from rollout.metrics import Metrics, counts_by_engine, episode_metrics
from rollout.tracking import STEP_KEY
from specroll.monitor import Traffic

_TIMED = ("rollout", "draft", "sync", "checks")


@dataclass
class Iteration:
    step: int
    episodes: list[Trajectory] = field(default_factory=list)
    logprob_gaps: list[float] = field(default_factory=list)
    concurrency: int = 0
    _started: float = field(default_factory=time.perf_counter)
    _seconds: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds.update({phase: time.perf_counter() - started})

    def traffic(self) -> Traffic:
        faults = (fault for episode in self.episodes for fault in episode.faults)
        broken = {
            url: str(e).partition(". ")[0] for url, e in faults if isinstance(e, ConstraintError)
        }
        return Traffic(counts_by_engine(self.episodes), self.concurrency, broken)

    def metrics(self) -> Metrics:
        # The rest of the time is the caller's.
        rest = time.perf_counter() - self._started - self._seconds.total()
        return {
            STEP_KEY: self.step,
            **episode_metrics(self.episodes, self._seconds["rollout"]),
            "train/logprob_gap": fmean(self.logprob_gaps) if self.logprob_gaps else None,
            "time/train_s": rest,
            **{f"time/{phase}_s": float(self._seconds[phase]) for phase in _TIMED},
        }
