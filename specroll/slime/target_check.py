"""Verifies the target weights that slime pushes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from sglang_bridge.protocol import Digests, Layout
from sglang_bridge.weights.digest import Drift
from specroll.errors import HealthError
from specroll.monitor.alarms import Alarm
from specroll.slime.shared_store import TrainerReport
from weight_sync.verify import against_majority, drift_from, has_no_majority

EngineTargets = Mapping[str, tuple[Layout, Digests]]
"""The target's layout and digests on each engine, by URL."""

_ROLLOUTS_KEPT = 4


class TargetCheck:
    """Compares the engines' targets with each other at once, and with the trainer's later."""

    def __init__(self) -> None:
        self._history: dict[int, EngineTargets] = {}
        self._waiting: list[TrainerReport] = []
        self.verified_at: int | None = None
        """The latest iteration at which the engines' target matched the trainer's."""

    def mismatches(self, targets: EngineTargets) -> dict[str, Drift]:
        """Returns, by URL, how engines differ from the majority of those with the same layout.

        It raises `HealthError` if engines differ and there is no majority.
        """
        engines = list(targets.values())
        drifts = against_majority("target", engines)
        if split := list(compress(targets, has_no_majority(engines, drifts))):
            raise HealthError(
                f"{' and '.join(split)} hold different targets after slime's push, and no majority "
                "says which is right. See their logs, and start the run again."
            )
        found = {url: drift for url, drift in zip(targets, drifts, strict=True) if drift}
        for url in found:
            if same := [
                step for step, earlier in self._history.items() if earlier.get(url) == targets[url]
            ]:
                found[url] = replace(found[url], equals=f"still that of iteration {max(same)}")
        return found

    def remember(self, rollout_id: int, targets: EngineTargets) -> None:
        """Records the engines' digests for a rollout, to compare with the trainer's later.

        Do not call this for an evaluation, which slime runs on the next iteration's weights.
        """
        self._history = {k: v for k, v in self._history.items() if k > rollout_id - _ROLLOUTS_KEPT}
        self._history[rollout_id] = targets

    def _drifts(
        self, trainer_report: TrainerReport, rollout_id: int
    ) -> Iterator[tuple[str, Drift | None]]:
        for url, (layout, digests) in self._history.get(rollout_id, {}).items():
            for described, expected in trainer_report.target_digests:
                if described == layout:
                    yield url, drift_from("target", layout, expected, digests)

    def alarms(self, arrived: Sequence[TrainerReport]) -> list[Alarm]:
        """Returns an alarm for each engine whose target differed from the trainer's.

        Iteration k trains from the weights of rollout k, or of rollout k + 1 in an asynchronous
        run, so either may match. A report that does not match rollout k waits for the next one.
        """
        alarms, waiting = [], []
        for trainer_report in [*self._waiting, *(f for f in arrived if f.target_digests)]:
            step = trainer_report.rollout_id
            now = dict(self._drifts(trainer_report, step))
            later = dict(self._drifts(trainer_report, step + 1))
            if any(drifts and not any(drifts.values()) for drifts in (now, later)):
                if not any(layout.opaque for layout, _ in trainer_report.target_digests):
                    self.verified_at = step
            elif max(self._history, default=step) <= step:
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
