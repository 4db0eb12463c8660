"""Notices when a draft that is loaded and running no longer suits what is sampled."""

from rollout.alarms import FLEET, Alarm
from sglang_bridge.counts import AcceptCounts

_MIN_STEPS = 200
"""Iterations are pooled until they have this many verify steps."""
_USELESS_DRAFTS = 0.15
_FALLEN, _RECOVERED = 0.5, 0.7
_SMOOTHING = 0.3


class TrafficWatch:
    def __init__(self) -> None:
        self._pooled = AcceptCounts()
        self._level: float | None = None
        self._best = 0.0
        self._alarm: Alarm | None = None

    def observe(self, live: AcceptCounts) -> list[Alarm]:
        """`live` is from engines whose draft is sound."""
        self._pooled = pooled = AcceptCounts.total([self._pooled, live])
        if pooled.verify_steps >= _MIN_STEPS:
            self._pooled, drafts = AcceptCounts(), pooled.accepted / pooled.verify_steps
            level = drafts if self._level is None else self._level
            self._level = level + _SMOOTHING * (drafts - level)
            self._best = max(self._best, self._level)
            if drafts < max(_USELESS_DRAFTS, _FALLEN * self._best):
                evidence = (
                    f"the live accept length is {1 + drafts:.2f}, and has been {1 + self._best:.2f}"
                    ", while the draft's digests and probe are right"
                )
                self._alarm = Alarm("draft-unsuited", FLEET, evidence)
            elif drafts > max(2 * _USELESS_DRAFTS, _RECOVERED * self._best):
                self._alarm = None
        return [self._alarm] if self._alarm else []
