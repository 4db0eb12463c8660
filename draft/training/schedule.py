"""When online training may take time, and when it isn't worth it."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

_PLATEAU_ROUNDS = 3
_RESTING_ROUNDS = 8
_REGRESSION_SHARE = 0.95


class TimeBudget:
    """A share of the time between rounds. An overrun is owed, and what is left over lapses."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._idle_since = self._deadline = monotonic()
        self._overrun_s = 0.0
        self.last_spent_s = 0.0
        self.is_open = False
        """This round began with time to spend."""

    @property
    def left_s(self) -> float:
        return self._deadline - monotonic()

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = monotonic()
        self._deadline = started + self._share * (started - self._idle_since) - self._overrun_s
        self.is_open = self._deadline > started
        yield
        self._idle_since = monotonic()
        self._overrun_s = max(0.0, self._idle_since - self._deadline)
        self.last_spent_s = self._idle_since - started


class PlateauDetector:
    """Rests a draft that training no longer improves, until it slips or some rounds have passed."""

    def __init__(self) -> None:
        self._plateau: list[float] = []
        self._skipped = 0

    def record(self, served: float, candidate: float) -> None:
        self._plateau = [] if candidate > served else [*self._plateau, served][-_PLATEAU_ROUNDS:]
        self._skipped = 0

    def should_skip(self, accept_length: float) -> bool:
        if len(self._plateau) < _PLATEAU_ROUNDS or self._skipped >= _RESTING_ROUNDS:
            return False
        self._skipped += 1
        return accept_length >= _REGRESSION_SHARE * min(self._plateau)
