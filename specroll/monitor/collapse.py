"""Detects a policy whose reward has collapsed, while its numbers stay finite."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance

from rollout.metrics import EPISODES_PATTERN, STEP_KEY
from specroll.monitor.alarms import Alarm

COLLAPSED_KEY = "health/collapsed"
_REWARD_KEY = re.compile(f"{EPISODES_PATTERN}/reward")
_WINDOW, _LASTING, _LONGEST = 10, 3, 100
_LOW, _RECOVERED = 0.25, 0.5
"""Shares of the way from an iteration's lowest reward up to the best level."""
_STANDARD_ERRORS = 3
_SMALLEST_FALL, _STEEP_FALL = 0.1, 2
"""In standard deviations of an episode's reward."""


@dataclass(frozen=True)
class _Reading:
    """The rewards of one iteration or evaluation."""

    step: int
    mean: float
    std: float
    lowest: float
    episodes: float


def _mean(readings: Sequence[_Reading]) -> float:
    return fmean(reading.mean for reading in readings)


def _episode_std(readings: Sequence[_Reading]) -> float:
    """Returns the standard deviation of the rewards of all these episodes."""
    mean = _mean(readings)
    return math.sqrt(fmean(one.std**2 + (one.mean - mean) ** 2 for one in readings))


def _standard_error(before: Sequence[_Reading], after: Sequence[_Reading]) -> float:
    """Returns how far the two means would differ by chance.

    Episodes of one prompt are alike, so iterations may differ by more than their episodes explain.
    """
    sides = (before, after)
    episodes = sum(1 / sum(one.episodes for one in side) for side in sides)
    squares = sum(len(side) * pvariance([one.mean for one in side]) for side in sides)
    between_iterations = squares / (len(before) + len(after) - 2)
    iterations = 1 / len(before) + 1 / len(after)
    by_episodes = _episode_std([*before, *after]) ** 2 * episodes
    return math.sqrt(max(by_episodes, between_iterations * iterations))


class _Series:
    """The training reward or one evaluation's, compared with its best stretch so far."""

    def __init__(self) -> None:
        self._recent: deque[_Reading] = deque(maxlen=_WINDOW)
        self._best: list[_Reading] = []
        self._count = 0
        self.low: list[_Reading] = []
        """The latest readings, for as long as they have all been low."""
        self.evidence: str | None = None

    def _is_low(self, reading: _Reading) -> bool:
        """A reward has no fixed zero, so the iteration's worst episode stands for it."""
        level = _mean(self._best)
        if math.isclose(reading.mean, level):  # the mean of equal rewards may round upwards
            return False
        fall, spread = level - reading.mean, _episode_std(self._best)
        share = _RECOVERED if self.evidence else _LOW
        is_near_the_worst = reading.mean - reading.lowest <= share * (level - reading.lowest)
        is_steep = fall > _STEEP_FALL * max(spread, reading.std)
        return fall > _SMALLEST_FALL * spread and (is_near_the_worst or is_steep)

    def add(self, reading: _Reading) -> None:
        if self._best and self._is_low(reading):
            self.low.append(reading)
        else:
            self.low, self.evidence = [], None
        self._recent.append(reading)
        self._count += 1
        # One lucky iteration is no level, so the first window grows until it is full.
        is_growing = len(self._best) < _WINDOW
        if not self.low and (is_growing or _mean(self._recent) > _mean(self._best)):
            self._best = list(self._recent)
        if len(self.low) >= _LASTING:
            self._judge(self.low[-_LONGEST:])

    def _judge(self, low: Sequence[_Reading]) -> None:
        level, now = _mean(self._best), _mean(low)
        # In a longer run, the best stretch and the worst are further apart by chance.
        errors = _STANDARD_ERRORS * math.sqrt(math.log(self._count))
        if level - now > errors * _standard_error(self._best, low):
            since = self.low[0].step
            self.evidence = f"the mean reward was {level:.3g}, and is {now:.3g} since step {since}"


class RewardWatch:
    """Reports `reward-collapsed` when most of a reward is lost, for long and beyond its noise."""

    def __init__(self) -> None:
        self._series: defaultdict[str, _Series] = defaultdict(_Series)

    @property
    def low_since(self) -> int | None:
        """The step since which training rewards are as low as in a collapse. It may be noise."""
        low = self._series["rollout"].low
        return low[0].step if low else None

    @property
    def alarms(self) -> list[Alarm]:
        found = ((name, series.evidence) for name, series in self._series.items())
        return [Alarm("reward-collapsed", name, evidence) for name, evidence in found if evidence]

    def observe(self, row: Mapping[str, float]) -> list[Alarm]:
        """Takes an iteration's metrics, and returns the alarms for as long as they hold."""
        for key, mean in row.items():
            if not _REWARD_KEY.fullmatch(key):
                continue
            name = key.removesuffix("/reward")
            reading = _Reading(
                step=int(row[STEP_KEY]),
                mean=mean,
                # A stored row may have only the mean.
                std=row.get(f"{key}_std", 0.0),
                lowest=row.get(f"{key}_min", min(0.0, mean)),
                episodes=row.get(f"{name}/episodes", 1),
            )
            self._series[name].add(reading)
        return self.alarms
