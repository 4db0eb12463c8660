"""Checks the MTP layers of slime's engines, which slime pushes and may train."""

from collections.abc import Iterator, Sequence

from sglang_bridge.protocol import Digests
from specroll.monitor.alarms import FLEET, Alarm
from specroll.slime.shared_store import ROLLOUTS_KEPT, TrainerReport
from specroll.slime.target_check import EngineWeights, zero_matrices
from weight_sync.report import abbreviated
from weight_sync.verify import against_majority, drift_between, drift_from

_MOVES_BEFORE_ADVICE = 3


class MtpCheck:
    """Compares MTP layers with the trainer's, or with the first seen if the trainer has none."""

    def __init__(self, *, trainer_has_layers: bool) -> None:
        self._trainer_has_layers = trainer_has_layers
        self._history: dict[int, EngineWeights] = {}
        self._first: EngineWeights = {}
        self._last: tuple[Digests, Digests] | None = None
        self._moves_without_mtp = 0
        self._waiting: list[TrainerReport] = []
        self._seen: dict[str, str] = {}
        self._compared: dict[str, str] = {}
        self.verified_at: int | None = None
        """The latest iteration at which the engines' layers matched the trainer's."""

    @property
    def alarms(self) -> list[Alarm]:
        found = [Alarm("mtp-differs", u, text) for u, text in (self._compared | self._seen).items()]
        if self._moves_without_mtp >= _MOVES_BEFORE_ADVICE and not found:
            evidence = (
                f"the policy has changed {self._moves_without_mtp} times, and its MTP layers never"
            )
            found.append(Alarm("mtp-not-trained", FLEET, evidence))
        return found

    def _faults(self, layers: EngineWeights) -> Iterator[tuple[str, str]]:
        outvoted = against_majority("draft", list(layers.values()))
        zeroed = zero_matrices(layers)
        for (url, (layout, actual)), minority in zip(layers.items(), outvoted, strict=True):
            firsts = (digests for known, digests in self._first.values() if known == layout)
            changed = drift_between("draft", layout, next(firsts, actual), actual)
            if count := zeroed.get(url):
                yield url, f"its MTP layers are lost: {count} hold only zeros"
            elif changed and not self._trainer_has_layers:
                names = abbreviated(changed.tensors)
                yield url, f"nothing pushes its MTP layers, and yet they have changed in {names}"
            elif minority:
                yield (
                    url,
                    f"its MTP layers differ from most engines' in {abbreviated(minority.tensors)}",
                )

    def observe_engines(
        self, rollout_id: int | None, layers: EngineWeights, targets: EngineWeights
    ) -> None:
        """Looks for lost and changed layers. `rollout_id` is None for an evaluation."""
        self._first = self._first or layers
        self._seen = dict(self._faults(layers))
        if rollout_id is None or not (url := next((u for u in layers if u in targets), None)):
            return
        self._history = {k: v for k, v in self._history.items() if k > rollout_id - ROLLOUTS_KEPT}
        self._history[rollout_id] = layers
        now = targets[url][1], layers[url][1]
        (target, mtp), self._last = self._last or now, now
        self._moves_without_mtp = (self._moves_without_mtp + (target != now[0])) * (mtp == now[1])

    def _differences(self, report: TrainerReport, rollout_id: int) -> dict[str, Sequence[str]]:
        drifts = {
            url: drift_from("draft", layout, expected, actual)
            for url, (layout, actual) in self._history.get(rollout_id, {}).items()
            if (expected := report.mtp_digests.get(layout.id)) is not None
        }
        return {url: drift.tensors if drift else () for url, drift in drifts.items()}

    def observe_trainer(self, arrived: Sequence[TrainerReport]) -> None:
        """Compares the trainer's digests with the engines', as `TargetCheck` does."""
        reports, self._waiting = [*self._waiting, *(r for r in arrived if r.mtp_digests)], []
        for report in reports:
            step = report.rollout_id
            same, later = (self._differences(report, k) for k in (step, step + 1))
            if any(same.values()) and max(self._history) <= step:
                self._waiting.append(report)
                continue
            evidence = f"its MTP layers differed from the trainer's of iteration {step}"
            self._compared = {
                url: f"{evidence}, in {abbreviated(names)}"
                for url, names in same.items()
                if names and later.get(url, names)
            }
            if same and not self._compared:
                self.verified_at = step
