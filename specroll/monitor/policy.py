"""Detects a policy that has diverged, and a trainer whose log-probs are not the engines'."""

import math
from dataclasses import dataclass
from enum import Enum
from statistics import median

from specroll.errors import HealthError
from specroll.monitor.alarms import FLEET, Alarm

GAP_KEY, GRAD_NORM_KEY, DIVERGED_KEY = "train/logprob_gap", "train/grad_norm", "health/diverged"
_SKIPPED_STEPS = 2
_CALIBRATION_READINGS, _MARGIN = 3, 5
_GROSS_MARGIN, _LASTING_READINGS = 2, 3


class DivergedError(HealthError):
    """The run stops because the policy has diverged, so its weights are not worth saving."""


class Precision(Enum):
    """The coarser of the trainer's and the engines' number formats, with its largest sound gap."""

    FLOAT32 = 0.02
    SIXTEEN_BITS = 0.1
    QUANTISED = 0.15

    @property
    def gross_gap(self) -> float:
        """In float32, the largest sound gap is a thousand times the usual one already."""
        sound: float = self.value
        return sound if self is Precision.FLOAT32 else _GROSS_MARGIN * sound


@dataclass(frozen=True)
class PolicyReading:
    """The trainer's numbers of one iteration. One that was not measured is None."""

    gap: float | None
    grad_norm: float | None
    is_float32: bool


class PolicyWatch:
    """Judges each iteration's log-prob gap and gradient norm.

    The gap's limit starts as that of the precision, so a fault that is there from the start is
    caught. It then falls to five times the run's first sound readings, but by at most that factor.
    A gap is gross by the starting limit alone, so that a run's slow drift never stops it.
    """

    def __init__(self, max_gap: float | None) -> None:
        self._max_gap = max_gap
        self._sound_gaps: list[float] = []
        self._bad_steps = 0
        self.gross_gaps = 0
        """How many of the latest readings of the gap were gross, in a row."""
        self._trainer_has_diverged = False
        self.is_not_finite_on_engines = False
        """Whether the policy that was pushed last gives the engines no finite log-probs."""

    @property
    def has_diverged(self) -> bool:
        return self._trainer_has_diverged or self.is_not_finite_on_engines

    @property
    def is_suspect(self) -> bool:
        """Whether the latest iteration had a number that is not finite."""
        return self._bad_steps > 0 or self.is_not_finite_on_engines

    def _limit(self, precision: Precision) -> float:
        ceiling: float = precision.value
        if self._max_gap or len(self._sound_gaps) < _CALIBRATION_READINGS:
            return self._max_gap or ceiling
        return min(ceiling, max(ceiling / _MARGIN, _MARGIN * median(self._sound_gaps)))

    def observe(
        self, gap: float | None, grad_norm: float | None, precision: Precision
    ) -> list[Alarm]:
        """Takes an iteration's readings, where it has any, and returns its alarms."""
        bad_gap, bad_norm = (not math.isfinite(value or 0) for value in (gap, grad_norm))
        self._bad_steps = self._bad_steps + 1 if bad_gap or bad_norm else 0
        self._trainer_has_diverged = bad_gap or self._bad_steps >= _SKIPPED_STEPS
        if bad_gap:
            return [Alarm("policy-diverged", FLEET, "the policy's log-probs are not finite")]
        if self._trainer_has_diverged:
            evidence = f"the gradient has not been finite for {self._bad_steps} iterations"
            return [Alarm("policy-diverged", FLEET, evidence)]
        return [] if gap is None else self._observe_gap(gap, precision)

    def _observe_gap(self, gap: float, precision: Precision) -> list[Alarm]:
        gross = max(precision.gross_gap, _GROSS_MARGIN * (self._max_gap or 0))
        self.gross_gaps = self.gross_gaps + 1 if gap > gross else 0
        limit = self._limit(precision)
        if gap > limit:
            evidence = f"the log-prob gap is {gap:.2g}, where rounding explains at most {limit:.2g}"
            lasts = self.gross_gaps >= _LASTING_READINGS
            if lasts:
                evidence += f", and has been above {gross:.2g} for {self.gross_gaps} iterations"
            return [Alarm("log-probs-differ", FLEET, evidence, is_grave=lasts)]
        if len(self._sound_gaps) < _CALIBRATION_READINGS:
            self._sound_gaps.append(gap)
        return []
