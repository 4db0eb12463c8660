"""Compares what an engine holds with what the trainer has."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from torch import Tensor

from sglang_bridge.digest import expected_digest, first_non_finite, misfit
from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import Holdings, Role, Shard


class SyncError(EngineError):
    """An engine does not hold what it should, or cannot be made to."""


class Verdict(StrEnum):
    VERIFIED = "verified"
    UNVERIFIABLE = "unverifiable"
    """Nothing differs, but some tensors (quantised ones, say) cannot be compared."""


@dataclass(frozen=True)
class EngineReport:
    url: str
    verdict: Verdict
    pause_s: float
    drifted: tuple[str, ...]
    """Tensors that had changed behind our back since the last sync, and are now restored."""


class Expectation:
    """The tensors that engines should hold in one role. Each digest is computed once."""

    def __init__(self, role: Role, tensors: Mapping[str, Tensor]) -> None:
        if name := first_non_finite(tensors):
            raise SyncError(
                f"The {role}'s {name} holds NaN or infinity, so nothing was pushed. "
                "Look at the loss and the learning rate."
            )
        self.role = role
        self.tensors = tensors
        self._digests: dict[Shard, str] = {}

    def check_fits(self, url: str, held: Holdings | None) -> None:
        if held is None:
            raise SyncError(f"{url} has no EAGLE3 draft. Restart it with a draft of this shape.")
        shards = (shard for shard, _ in held.digests)
        if problem := misfit(self.tensors, shards, complete=not held.opaque):
            raise SyncError(
                f"The {self.role} does not fit {url}: {problem}. Nothing was pushed. "
                f"Start the engine with a {self.role} of the same architecture."
            )

    def differences(self, held: Holdings) -> list[str]:
        for shard, _ in held.digests:
            if shard not in self._digests:
                self._digests[shard] = expected_digest(shard, self.tensors[shard.name])
        names = {shard.name for shard, digest in held.digests if digest != self._digests[shard]}
        return [f"{self.role}:{name}" for name in sorted(names)]
