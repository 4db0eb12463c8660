"""Limits the time that online training takes, and skips rounds while they do not pay."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

_TRIAL_SHARE = 0.1
"""The part of the time share that may be spent on rounds that do not pay."""
_SAVED_ROUNDS = 2
_SMOOTHING, _ENOUGH_STEPS = 0.5, 200
_SLIPPED_SHARE = 0.9
_GAIN_OF_A_NEW_DRAFT = 0.2


@dataclass(frozen=True)
class DraftUse:
    """What the engines made of the draft in one iteration.

    Attributes:
        seconds: The time of the decode steps that a better draft would make fewer. Prefill, tools
            and steps at batch sizes where drafting is far from paying do not count.
        verify_steps: The steps that drafted. 0 if they were not counted.
        accepted: The draft tokens that those accepted.
        first_accepted: The steps that accepted their first draft token.
        upkeep_s: The time that capturing features and delivering a new draft took.
        iterations_left: The rollouts that a gain would still shorten, if the run's end is known.
    """

    seconds: float
    verify_steps: int = 0
    accepted: int = 0
    first_accepted: int = 0
    upkeep_s: float = 0.0
    iterations_left: int | None = None


@dataclass(frozen=True)
class Round:
    """The held-out accept lengths before and after a round, and its time."""

    served: float
    candidate: float
    scoring_s: float
    training_s: float = 0.0


class TimeBudget:
    """Allows each training round a share of the time since the previous one.

    An overrun is deducted from later rounds. Unused time is not carried over.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._idle_since = self._deadline = monotonic()
        self._overrun_s = 0.0
        self.idle_s = self.last_spent_s = 0.0

    @property
    def is_open(self) -> bool:
        """Whether the next round will have time, if it comes after as long as the last did."""
        return self._share * self.idle_s > self._overrun_s

    @property
    def left_s(self) -> float:
        """The seconds that remain in this round, which are negative after an overrun."""
        return self._deadline - monotonic()

    def leave_out(self, seconds: float) -> None:
        """Ignores time since the last round that was no part of the run."""
        self._idle_since += seconds

    @contextmanager
    def spending(self, *, is_free: bool = False) -> Iterator[None]:
        """Times the block as one round: sets its deadline, and records any overrun.

        A round that `is_free` delays nothing, so it cannot overrun.
        """
        started = monotonic()
        self.idle_s = started - self._idle_since
        self._deadline = started + self._share * self.idle_s - self._overrun_s
        yield
        self._idle_since = monotonic()
        self._overrun_s = 0.0 if is_free else max(0.0, self._idle_since - self._deadline)
        self.last_spent_s = self._idle_since - started


class Payback:
    """Allows training only while the rollout time that it saves exceeds what it costs.

    It keeps a balance in seconds. A round's whole cost is debited. Its gain is credited for
    `iterations` iterations, once it has made up for earlier rounds' losses, so that noise earns
    nothing. A small share of all time is credited too, because only a round can tell whether
    training pays again. A draft that `is_new`, or whose acceptance falls, is lent one round.
    """

    def __init__(self, iterations: int, time_share: float, steps: int) -> None:
        self._iterations, self._time_share, self._steps = iterations, time_share, steps
        self.is_new = False
        self._balance_s = self._idle_s = self._overhead_s = 0.0
        self._round: Round | None = None
        self._lost = 0.0
        self._level = self._trained_level = 0.0

    @property
    def is_due(self) -> bool:
        """Whether the next iteration will have paid off the debt, if it is as long as the last."""
        return self._balance_s + _TRIAL_SHARE * self._time_share * self._idle_s >= 0

    @property
    def training_s(self) -> float:
        """How long a round may train. A much shorter one would be mostly overhead."""
        return max(self._balance_s, 2 * self._overhead_s)

    def _credit(self, seconds: float, rounds: int = _SAVED_ROUNDS) -> None:
        """Credits only up to some whole rounds, so that early gains do not decide for long."""
        limit_s = rounds * (self._time_share * self._idle_s + self._overhead_s)
        self._balance_s = min(self._balance_s + seconds, max(self._balance_s, limit_s))

    def earn(self, idle_s: float) -> None:
        """Takes the duration of an iteration, without its round."""
        self._idle_s = idle_s
        self._credit(_TRIAL_SHARE * self._time_share * idle_s)

    def record(self, done: Round) -> None:
        """Takes a round, which `settle` prices."""
        self._round = done

    def _worth_s(self, use: DraftUse) -> float:
        """Returns the seconds that a gain would save, for each unit of it."""
        left = self._iterations if use.iterations_left is None else use.iterations_left
        worth_s = min(self._iterations, left) * use.seconds
        if self._round and use.verify_steps:
            # Engines that draft fewer tokens than are scored see less of a gain.
            scored = (self._round.served - 1) * use.verify_steps
            worth_s *= use.accepted / scored if use.accepted < scored else 1
        return worth_s

    def _fall(self, use: DraftUse) -> float:
        """Returns the share of accept length that the draft has newly lost, if that is large."""
        if not use.verify_steps:
            return 0.0
        # From the first draft token alone, since engines may vary the number of steps.
        rate = use.first_accepted / use.verify_steps
        length = sum(rate**depth for depth in range(self._steps + 1))
        weight = _SMOOTHING * min(1, use.verify_steps / _ENOUGH_STEPS)
        self._level += (weight if self._level else 1) * (length - self._level)
        before = self._trained_level = self._trained_level or self._level
        if self._level >= _SLIPPED_SHARE * before:
            return 0.0
        self._trained_level, self._lost = self._level, 0.0
        return 1 - self._level / before

    def settle(self, use: DraftUse) -> None:
        """Prices the last round and any fall in acceptance, by an iteration's use of the draft."""
        worth_s, hoped = self._worth_s(use), self._fall(use)
        if self.is_new:
            hoped, self.is_new = _GAIN_OF_A_NEW_DRAFT, False
        done, self._round = self._round, None
        self._balance_s -= use.upkeep_s
        if done:
            self._overhead_s = done.scoring_s + use.upkeep_s
            gain = 1 - done.served / done.candidate - self._lost
            self._lost = max(0.0, -gain)
            self._balance_s -= done.scoring_s + done.training_s
            self._credit(worth_s * max(0.0, gain))
            self._trained_level = self._level = self._level * max(1, done.candidate / done.served)
        self._credit(worth_s * hoped, rounds=1)
