"""Limits the time that online training takes, and skips rounds when it no longer helps."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

_PLATEAU_ROUNDS = 3
_MAX_SKIPPED_ROUNDS = 8
_REGRESSION_SHARE = 0.95


class TimeBudget:
    """Allows each training round a share of the time since the previous one.

    An overrun is deducted from later rounds. Unused time is not carried over.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._idle_since = self._deadline = monotonic()
        self._overrun_s = 0.0
        self.last_spent_s = 0.0
        self.is_open = False
        """Whether this round began with time to spend."""

    @property
    def left_s(self) -> float:
        """The seconds that remain in this round, which are negative after an overrun."""
        return self._deadline - monotonic()

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Times the block as one round: sets its deadline, and records any overrun."""
        started = monotonic()
        self._deadline = started + self._share * (started - self._idle_since) - self._overrun_s
        self.is_open = self._deadline > started
        yield
        self._idle_since = monotonic()
        self._overrun_s = max(0.0, self._idle_since - self._deadline)
        self.last_spent_s = self._idle_since - started


class PlateauDetector:
    """Pauses training once several rounds in a row have not improved the draft.

    Training resumes when the accept length drops, or after a fixed number of skipped rounds.
    """

    def __init__(self) -> None:
        self._plateau: list[float] = []
        self._skipped = 0

    def record(self, served: float, candidate: float) -> None:
        """Records the accept lengths of the served and the trained draft after a round."""
        self._plateau = [] if candidate > served else [*self._plateau, served][-_PLATEAU_ROUNDS:]
        self._skipped = 0

    def should_skip(self, accept_length: float) -> bool:
        """Returns whether to skip this round, and counts the round towards the pause's end."""
        if len(self._plateau) < _PLATEAU_ROUNDS or self._skipped >= _MAX_SKIPPED_ROUNDS:
            return False
        self._skipped += 1
        return accept_length >= _REGRESSION_SHARE * min(self._plateau)
