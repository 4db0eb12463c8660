"""Checks the target that slime pushed: among the engines at once, and with the trainer's later."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from sglang_bridge.protocol import Digests, Layout
from sglang_bridge.weights.digest import Drift
from specroll.errors import HealthError
from specroll.monitor.alarms import Alarm
from specroll.slime.shared_store import TrainerReport
from weight_sync.verify import against_majority, drift_from, has_no_majority

Held = Mapping[str, tuple[Layout, Digests]]

_ROLLOUTS_KEPT = 4


class TargetCheck:
    def __init__(self) -> None:
        self._held: dict[int, Held] = {}
        self._waiting: list[TrainerReport] = []
        self.verified_at: int | None = None
        """The latest iteration whose target was found in the engines."""

    def mismatches(self, held: Held) -> dict[str, Drift]:
        """The engines that differ from most of their kind."""
        engines = list(held.values())
        drifts = against_majority("target", engines)
        if split := list(compress(held, has_no_majority(engines, drifts))):
            raise HealthError(
                f"{' and '.join(split)} hold different targets after slime's push, and no majority "
                "says which is right. See their logs, and start the run again."
            )
        found = {url: drift for url, drift in zip(held, drifts, strict=True) if drift}
        for url in found:
            if same := [step for step, then in self._held.items() if then.get(url) == held[url]]:
                found[url] = replace(found[url], equals=f"still that of iteration {max(same)}")
        return found

    def remember(self, rollout_id: int, held: Held) -> None:
        """Not for an evaluation, which slime runs on the next iteration's weights."""
        self._held = {k: v for k, v in self._held.items() if k > rollout_id - _ROLLOUTS_KEPT}
        self._held[rollout_id] = held

    def _drifts(
        self, trainer_report: TrainerReport, rollout_id: int
    ) -> Iterator[tuple[str, Drift | None]]:
        for url, (layout, digests) in self._held.get(rollout_id, {}).items():
            for described, expected in trainer_report.target_digests:
                if described == layout:
                    yield url, drift_from("target", layout, expected, digests)

    def alarms(self, arrived: Sequence[TrainerReport]) -> list[Alarm]:
        """Iteration k trains from the weights of rollout k, or if it is asynchronous, of k + 1."""
        alarms, waiting = [], []
        for trainer_report in [*self._waiting, *(f for f in arrived if f.target_digests)]:
            step = trainer_report.rollout_id
            now, later = (
                dict(self._drifts(trainer_report, step)),
                dict(self._drifts(trainer_report, step + 1)),
            )
            if any(drifts and not any(drifts.values()) for drifts in (now, later)):
                if not any(layout.opaque for layout, _ in trainer_report.target_digests):
                    self.verified_at = step
            elif max(self._held, default=step) <= step:
                waiting.append(trainer_report)
            else:
                for url, drift in (later or now).items():
                    both = filter(None, (drift, now.get(url)))
                    if drift and (drift := min(both, key=lambda one: len(one.tensors))):
                        evidence = (
                            f"its target differed from the trainer's of iteration {step} in "
                            f"{len(drift.tensors)} tensors, such as {drift.tensors[0]}"
                        )
                        alarms.append(Alarm("target-differs", url, evidence))
        self._waiting = waiting
        return alarms
