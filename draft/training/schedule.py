"""When online training may take time, and when it isn't worth it."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

_FRUITLESS_ROUNDS = 3
_RESTING_ROUNDS = 8
_SLIPPED_SHARE = 0.95


class TimeBudget:
    """A share of the time between rounds. An overrun is owed, and what is left over lapses."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._idle_since = self._due = monotonic()
        self._owed_s = 0.0
        self.last_spent_s = 0.0
        self.is_open = False
        """This round began with time to spend."""

    @property
    def left_s(self) -> float:
        return self._due - monotonic()

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = monotonic()
        self._due = started + self._share * (started - self._idle_since) - self._owed_s
        self.is_open = self._due > started
        yield
        self._idle_since = monotonic()
        self._owed_s = max(0.0, self._idle_since - self._due)
        self.last_spent_s = self._idle_since - started


class PlateauDetector:
    """Rests a draft that training no longer improves, until it slips or some rounds have passed."""

    def __init__(self) -> None:
        self._plateau: list[float] = []
        self._rested = 0

    def note(self, served: float, candidate: float) -> None:
        self._plateau = [] if candidate > served else [*self._plateau, served][-_FRUITLESS_ROUNDS:]
        self._rested = 0

    def should_skip(self, accept_length: float) -> bool:
        if len(self._plateau) < _FRUITLESS_ROUNDS or self._rested >= _RESTING_ROUNDS:
            return False
        self._rested += 1
        return accept_length >= _SLIPPED_SHARE * min(self._plateau)
