"""Detects a collapse of accept length, an unsuited draft or rule, and a lack of speed-up."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Handshake
from specroll.monitor.alarms import FLEET, Alarm
from specroll.trainer.draft_learner import RULE_KEY

_MIN_STEPS = 200
"""Iterations are pooled until they have this many verify steps."""
_USELESS_DRAFTS, _DEAD_NETWORK = 0.15, 0.03
_FALLEN, _RECOVERED = 0.5, 0.7
_SMOOTHING = 0.3
_STANDARD_ERRORS = 3
_IDLE_SPEEDUP, _PAYING_SPEEDUP = 1.05, 1.15
_RULE_ROUNDS, _BETTER_RULE = 3, 1.1
_ADVICE_BY_RULE = {
    "greedy": "Turning engine.rejection_sampling off {gain}.",
    "rejection": "Turning engine.rejection_sampling on {gain}. It needs SGLang 0.5.21 and top-k 1.",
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
        scope = " at one step" if steps_vary else ""
        if steps_vary:
            live = replace(live.first_drafts(), alone=live.alone)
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
            elif any(pooled.alone) and pooled.alone[1] < _DEAD_NETWORK * sum(pooled.alone):
                evidence = "only lookup's tokens are accepted, and hardly any of the network's"
                self._alarm = Alarm("draft-unsuited", FLEET, evidence)
            elif drafts > max(2 * _USELESS_DRAFTS, _RECOVERED * self._best):
                self._alarm = None
        return [self._alarm] if self._alarm else []


class CollapseWatch:
    """Detects that the network's first token is suddenly accepted at most `fallen` times as often.

    With `expects_accepts`, a first iteration that accepts next to nothing is a collapse too.
    """

    def __init__(self, *, expects_accepts: bool, fallen: float = _FALLEN) -> None:
        self._fallen = fallen
        self._rate = 2 * _USELESS_DRAFTS if expects_accepts else 0.0

    def observe(self, live: AcceptCounts) -> bool:
        """Adds an iteration's counts, and returns whether they are a new collapse."""
        first = live.network_first_drafts()
        if not first.verify_steps:
            return False
        rate, before = first.accepted / first.verify_steps, self._rate
        noise = _STANDARD_ERRORS * math.sqrt(before * (1 - before) / first.verify_steps)
        has_collapsed = rate < min(self._fallen * before, before - noise)
        self._rate = rate if has_collapsed else max(rate, before + _SMOOTHING * (rate - before))
        return has_collapsed


def _decode_times(engines: Iterable[Handshake]) -> dict[str, tuple[float, float]]:
    """Returns each engine process's decoding time, and what that would be without a draft."""
    stats = {one.instance: one.decode_stats for one in engines}
    return {name: (one.spent_s, one.plain_s) for name, one in stats.items() if one}


class Gain(NamedTuple):
    """What the draft did for some rollouts. Each is None where the engines cannot tell."""

    speedup: float | None
    saved_s: float | None
    alarms: list[Alarm]


class SpeedupWatch:
    """Reports `speculation-does-not-pay` when drafting makes decoding hardly any faster."""

    def __init__(self, since: Iterable[Handshake] = ()) -> None:
        self._before = _decode_times(since)
        self._alarm: Alarm | None = None

    def skip(self, before: Iterable[Handshake], after: Iterable[Handshake]) -> None:
        """Leaves out the decoding between two handshakes with each engine."""
        start = _decode_times(before)
        for engine, last in _decode_times(after).items():
            base, first = self._before.get(engine, (0, 0)), start.get(engine, (0, 0))
            self._before[engine] = base[0] + last[0] - first[0], base[1] + last[1] - first[1]

    def observe(self, engines: Sequence[Handshake], rollout_s: float) -> Gain:
        """Returns the gain of the rollouts since the last call, and the alarm while it holds.

        Those took `rollout_s`, of which only decoding gains.
        """
        before, now = self._before, _decode_times(engines)
        self._before = before | now  # an engine may miss one check
        if not now:
            return Gain(None, None, [self._alarm] if self._alarm else [])
        # A rollout waits for its slowest engine.
        spent_s, plain_s = (
            max(times[part] - before.get(engine, (0, 0))[part] for engine, times in now.items())
            for part in (0, 1)
        )
        # At a fixed depth the times are fitted, and too rough for so fine a limit.
        if spent_s > 0 and any(engine.draft and engine.draft.adapts for engine in engines):
            if plain_s < _IDLE_SPEEDUP * spent_s:
                ratio = plain_s / spent_s
                evidence = f"decoding is about {ratio:.2f} times as fast as without a draft"
                self._alarm = Alarm("speculation-does-not-pay", FLEET, evidence)
            elif plain_s > _PAYING_SPEEDUP * spent_s:
                self._alarm = None
        saved_s = plain_s - spent_s
        speedup = 1 + saved_s / max(spent_s, rollout_s) if spent_s > 0 else None
        return Gain(speedup, saved_s, [self._alarm] if self._alarm else [])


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
