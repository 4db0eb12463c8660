"""Limits the time that online training takes, and skips rounds while they do not pay."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

_TRIAL_SHARE = 0.15
"""The part of the time share that may be spent on rounds that do not pay."""
_REMEMBERED_ROUNDS = 2
_SMOOTHING = 0.5
_SLIPPED_SHARE = 0.9


class TimeBudget:
    """Allows each training round a share of the time since the previous one.

    An overrun is deducted from later rounds. Unused time is not carried over.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._idle_since = self._deadline = monotonic()
        self._overrun_s = 0.0
        self.idle_s = self.last_spent_s = 0.0
        self.is_open = False
        """Whether this round began with time to spend."""

    @property
    def left_s(self) -> float:
        """The seconds that remain in this round, which are negative after an overrun."""
        return self._deadline - monotonic()

    @contextmanager
    def spending(self, *, is_free: bool = False) -> Iterator[None]:
        """Times the block as one round: sets its deadline, and records any overrun.

        A round that `is_free` delays nothing, so it cannot overrun.
        """
        started = monotonic()
        self.idle_s = started - self._idle_since
        self._deadline = started + self._share * self.idle_s - self._overrun_s
        self.is_open = self._deadline > started
        yield
        self._idle_since = monotonic()
        self._overrun_s = 0.0 if is_free else max(0.0, self._idle_since - self._deadline)
        self.last_spent_s = self._idle_since - started


class Payback:
    """Allows training only while the rollout time that it saves exceeds what it costs.

    It keeps a balance in seconds. A round's gain is credited for `iterations` iterations, and its
    time is debited. A loss of accept length is credited, since training may win it back. A small
    share of all time is credited too, because only a round can tell whether training pays again.
    """

    def __init__(self, iterations: float, time_share: float) -> None:
        self._iterations, self._free_share = iterations, _TRIAL_SHARE * time_share
        self._balance_s = self._round_s = 0.0
        self._trained_to: float | None = None
        self._level = 0.0

    def _credit(self, seconds: float) -> None:
        # Bounded, so that neither early gains nor one unlucky score decide for long.
        limit_s = _REMEMBERED_ROUNDS * self._round_s
        self._balance_s = max(-limit_s, min(limit_s, self._balance_s + seconds))

    def allows(self, accept_length: float, idle_s: float, rollout_s: float) -> bool:
        """Returns whether to train a draft of this accept length, `idle_s` after the last round."""
        self._credit(self._free_share * idle_s)
        if self._trained_to:
            self._level += _SMOOTHING * (accept_length - self._level)
            if self._level < _SLIPPED_SHARE * self._trained_to:
                self._credit(self._iterations * rollout_s * (1 - self._level / self._trained_to))
        return self._balance_s >= 0

    def record(self, served: float, candidate: float, cost_s: float, rollout_s: float) -> None:
        """Settles a round that took the accept length from `served` to `candidate`."""
        self._round_s = cost_s
        self._credit(self._iterations * rollout_s * (1 - served / candidate) - cost_s)
        level = self._level if self._trained_to else served
        self._trained_to = self._level = level * max(1, candidate / served)
