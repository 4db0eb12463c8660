"""Checks the MTP layers of slime's engines, which slime pushes and may train."""

from collections.abc import Iterator, Sequence

from sglang_bridge.protocol import Digests
from specroll.monitor.alarms import FLEET, Alarm
from specroll.slime.digest_history import DigestHistory, EngineWeights
from specroll.slime.shared_store import TrainerReport
from specroll.slime.target_check import zero_matrices
from weight_sync.report import abbreviated
from weight_sync.verify import against_majority, drift_between

_MOVES_BEFORE_ADVICE = 3


class MtpCheck:
    """Compares MTP layers with the trainer's, or with the first seen if the trainer has none."""

    def __init__(self, *, trainer_has_layers: bool) -> None:
        self._trainer_has_layers = trainer_has_layers
        self._history = DigestHistory("draft")
        self._first: EngineWeights = {}
        self._last: tuple[Digests, Digests] | None = None
        self._moves_without_mtp = 0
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
                names = abbreviated(minority.tensors)
                yield url, f"its MTP layers differ from most engines' in {names}"

    def observe_engines(
        self, rollout_id: int | None, layers: EngineWeights, targets: EngineWeights
    ) -> None:
        """Looks for lost and changed layers. `rollout_id` is None for an evaluation."""
        self._first = self._first or layers
        self._seen = dict(self._faults(layers))
        url = next((url for url in layers if url in targets), None)
        if rollout_id is None or url is None:
            return
        self._history.record(rollout_id, layers)
        target, mtp = targets[url][1], layers[url][1]
        last_target, last_mtp = self._last or (target, mtp)
        self._last = target, mtp
        if mtp != last_mtp:
            self._moves_without_mtp = 0
        elif target != last_target:
            self._moves_without_mtp += 1

    def observe_trainer(self, arrived: Sequence[TrainerReport]) -> None:
        """Names the engines whose layers were not the trainer's in either rollout."""
        for comparison in self._history.compare((r.rollout_id, r.mtp_digests) for r in arrived):
            step = comparison.step
            same, later = comparison.drifts[step], comparison.drifts[step + 1]
            evidence = f"its MTP layers differed from the trainer's of iteration {step}"
            self._compared = {
                url: f"{evidence}, in {abbreviated(drift.tensors)}"
                for url, drift in same.items()
                if drift and later.get(url, drift)
            }
            if same and not self._compared:
                self.verified_at = step
