"""Detects a collapse of accept length, an unsuited draft or rule, and a lack of speed-up."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import median

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import DecodeStats, Handshake
from specroll.monitor.alarms import FLEET, Alarm
from specroll.trainer.draft_learner import RULE_KEY

_MIN_STEPS = 200
"""Iterations are pooled until they have this many verify steps."""
_USELESS_DRAFTS = 0.15
_FALLEN, _RECOVERED = 0.5, 0.7
_SMOOTHING = 0.3
_STANDARD_ERRORS = 3
_IDLE_SPEEDUP, _PAYING_SPEEDUP = 1.05, 1.15
_RULE_ROUNDS, _BETTER_RULE = 3, 1.1
_ADVICE_BY_RULE = {
    "greedy": "Turning engine.rejection_sampling off {gain}.",
    "rejection": "Turning engine.rejection_sampling on {gain}. It needs SGLang 1.0.1, and top-k 1.",
}


class TrafficWatch:
    """Reports `draft-unsuited` when the live accept length is very low, or far below its best."""

    def __init__(self) -> None:
        self._pooled = AcceptCounts()
        self._level: float | None = None
        self._best = 0.0
        self._alarm: Alarm | None = None

    def observe(
        self, live: AcceptCounts, *, steps_vary: bool = False, is_verified: bool = True
    ) -> list[Alarm]:
        """Adds an iteration's counts, and returns the alarm for as long as it holds.

        `live` must come only from engines with no fault. With `steps_vary`, only the first draft
        position counts, so that a change of step count does not look like a change of acceptance.
        `is_verified` says that the engines' draft has been verified.
        """
        live, scope = (live.first_drafts(), " at one step") if steps_vary else (live, "")
        self._pooled = pooled = AcceptCounts.total([self._pooled, live])
        if pooled.verify_steps >= _MIN_STEPS:
            self._pooled, drafts = AcceptCounts(), pooled.accepted / pooled.verify_steps
            level = drafts if self._level is None else self._level
            self._level = level + _SMOOTHING * (drafts - level)
            self._best = max(self._best, self._level)
            if drafts < max(_USELESS_DRAFTS, _FALLEN * self._best):
                evidence = f"the live accept length{scope} is {1 + drafts:.2f}, "
                if drafts < _FALLEN * self._best:
                    evidence += f"and has been {1 + self._best:.2f}"
                else:
                    evidence += "so hardly any draft token is accepted"
                if is_verified:
                    evidence += ". Nothing failed to load: the draft's digests and probe are right"
                self._alarm = Alarm("draft-unsuited", FLEET, evidence)
            elif drafts > max(2 * _USELESS_DRAFTS, _RECOVERED * self._best):
                self._alarm = None
        return [self._alarm] if self._alarm else []


class CollapseWatch:
    """Detects that the first draft token is suddenly accepted half as often as before.

    With `expects_accepts`, a first iteration that accepts next to nothing is a collapse too.
    """

    def __init__(self, *, expects_accepts: bool) -> None:
        self._rate = 2 * _USELESS_DRAFTS if expects_accepts else 0.0

    def observe(self, live: AcceptCounts) -> bool:
        """Adds an iteration's counts, and returns whether they are a new collapse."""
        first = live.first_drafts()
        if not first.verify_steps:
            return False
        rate, before = first.accepted / first.verify_steps, self._rate
        noise = _STANDARD_ERRORS * math.sqrt(before * (1 - before) / first.verify_steps)
        has_collapsed = rate < min(_FALLEN * before, before - noise)
        self._rate = rate if has_collapsed else max(rate, before + _SMOOTHING * (rate - before))
        return has_collapsed


def _decode_stats(engines: Iterable[Handshake]) -> dict[str, DecodeStats]:
    """Returns the decoding times of the engines that measure them, by engine process."""
    return {one.instance: one.decode_stats for one in engines if one.decode_stats}


class SpeedupWatch:
    """Reports `speculation-does-not-pay` when drafting makes decoding hardly any faster."""

    def __init__(self, since: Iterable[Handshake] = ()) -> None:
        self._before = _decode_stats(since)
        self._alarm: Alarm | None = None

    def skip(self, before: Iterable[Handshake], after: Iterable[Handshake]) -> None:
        """Leaves out the decoding between two handshakes with each engine."""
        start, end = _decode_stats(before), _decode_stats(after)
        for engine in start.keys() & end.keys() & self._before.keys():
            base, first, last = self._before[engine], start[engine], end[engine]
            self._before[engine] = DecodeStats(
                speedups=base.speedups,
                spent_s=base.spent_s + last.spent_s - first.spent_s,
                plain_s=base.plain_s + last.plain_s - first.plain_s,
            )

    def observe(
        self, engines: Iterable[Handshake], rollout_s: float
    ) -> tuple[float | None, list[Alarm]]:
        """Returns the speed-up of the rollouts since the last call, and the alarm while it holds.

        Those took `rollout_s`, of which only decoding gains. The speed-up is None if no engine has
        timed its decoding.
        """
        now = _decode_stats(engines)
        before, self._before = [self._before[i] for i in now if i in self._before], now
        spent_s = sum(one.spent_s for one in now.values()) - sum(one.spent_s for one in before)
        plain_s = sum(one.plain_s for one in now.values()) - sum(one.plain_s for one in before)
        speedup = plain_s / spent_s if spent_s > 0 else None
        if speedup and speedup < _IDLE_SPEEDUP:
            evidence = f"decoding is about {speedup:.2f} times as fast as without a draft"
            self._alarm = Alarm("speculation-does-not-pay", FLEET, evidence)
        elif speedup and speedup > _PAYING_SPEEDUP:
            self._alarm = None
        if speedup:
            speedup = 1 + (plain_s - spent_s) / max(spent_s, rollout_s * len(now))
        return speedup, [self._alarm] if self._alarm else []


class RuleWatch:
    """Gives advice once, when the trainer predicts longer drafts under another acceptance rule.

    It is no alarm, because it holds for many healthy runs.
    """

    def __init__(self) -> None:
        self._rounds: deque[Mapping[str, float]] = deque(maxlen=_RULE_ROUNDS)
        self._has_advised = False

    def observe(self, row: Mapping[str, float], rule: str) -> str | None:
        """Reads the trainer's predictions, and returns any advice for engines with this rule."""
        keys = {name: RULE_KEY.format(name) for name in (rule, *_ADVICE_BY_RULE)}
        if all(map(row.get, keys.values())):
            self._rounds.append(row)
        if self._has_advised or len(self._rounds) < _RULE_ROUNDS:
            return None
        lengths = {name: median(r[key] for r in self._rounds) for name, key in keys.items()}
        best = max(_ADVICE_BY_RULE, key=lengths.__getitem__)
        if lengths[best] <= _BETTER_RULE * lengths[rule]:
            return None
        self._has_advised = True
        gain = (
            f"would raise the accept length from {lengths[rule]:.2f} to about {lengths[best]:.2f}"
        )
        return _ADVICE_BY_RULE[best].format(gain=gain)
