"""Detects engines that sample from another distribution than the policy's."""

import math
from collections import deque
from itertools import accumulate

from specroll.monitor.alarms import FLEET, Alarm
from specroll.trainer.sampling_bias import Tally

BIAS_KEY = "train/sampling_bias"
_ITERATIONS = 64
_STANDARD_ERRORS = 6
_TEMPERATURE_ERROR = 0.02
"""A temperature that is off by this share moves the excess by as much of its variance."""
_RAREST_SURPRISAL = 12
_LARGEST_GAP = 0.3
"""Beyond it, the engines had another model, which other alarms are about."""


def _unexplained(tally: Tally) -> float:
    """Returns the standard errors of excess that neither rounding nor filtering can explain."""
    rounding = tally.gap + _TEMPERATURE_ERROR * tally.variance
    staleness = _RAREST_SURPRISAL * max(0.0, tally.lost_mass)
    # The most that keeping this share of the episodes can do, even if chosen by their surprisal.
    choice = max(0.0, math.log(tally.sampled_episodes / tally.episodes))
    filtering = math.sqrt(2 * choice * tally.episodes_worth * tally.variance)
    return (abs(tally.excess) - rounding - staleness - filtering) / math.sqrt(tally.variance)


class SamplingWatch:
    """Judges every span of recent iterations that ends with the latest.

    Long spans let small batches add up to evidence, and short ones catch a fault that begins late.
    A span must also be biased without its worst iteration, so that no single one stops a run.
    """

    def __init__(self) -> None:
        self._recent: deque[Tally] = deque(maxlen=_ITERATIONS)
        self._skipped_episodes = 0.0

    def observe(self, tally: Tally, settings_are_known: bool = True) -> list[Alarm]:
        """Takes an iteration's tally, and returns its alarms."""
        if not (tally.standard_errors and tally.gap <= _LARGEST_GAP * tally.tokens):
            self._skipped_episodes += tally.sampled_episodes  # which is a filter too
            return []
        self._recent.appendleft(tally + Tally(sampled_episodes=self._skipped_episodes))
        self._skipped_episodes = 0.0
        for length, total in enumerate(accumulate(self._recent), 1):
            if length == 1 or _unexplained(total) < _STANDARD_ERRORS:
                continue
            span = sorted(list(self._recent)[:length], key=lambda one: one.excess * total.excess)
            if _unexplained(sum(span[:-1], Tally())) < _STANDARD_ERRORS:
                continue
            evidence = (
                f"over {length} iterations, the sampled tokens' surprisal less the policy's "
                f"entropy is {total.excess / total.tokens:+.2g} nats, or "
                f"{total.standard_errors:+.0f} standard errors"
            )
            if not settings_are_known:
                evidence += ", unless your own function samples with other settings than the flags"
            return [Alarm("sampling-biased", FLEET, evidence, is_grave=settings_are_known)]
        return []
