"""What a sync found, engine by engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from sglang_bridge.weights.digest import Drift

TransportName = Literal["file", "cuda-ipc", "nccl", "gloo"]


def abbreviated(names: Sequence[str]) -> str:
    """Lists the first few tensor names for a message, and counts the rest."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


class Verdict(StrEnum):
    VERIFIED = "verified"
    UNVERIFIABLE = "unverifiable"
    """Nothing differs, but some tensors (quantised ones, say) cannot be compared."""
    WRONG = "wrong"
    """It holds something other than what the trainer has, and is paused."""
    FAILED = "failed"
    """It hung, died, or could not take this model."""


@dataclass(frozen=True)
class EngineReport:
    url: str
    verdict: Verdict
    problem: str | None = None
    """Why it is not verified."""
    transport: TransportName | None = None
    """None if nothing was sent."""
    pause_s: float = 0.0
    drifts: tuple[Drift, ...] = ()
    """What had changed behind our back since the last sync. If it serves, that is restored."""
    restarted: bool = False
    has_digests: bool = True
    """False without the plugin."""

    @property
    def drifted(self) -> tuple[str, ...]:
        return tuple(f"{drift.role}:{name}" for drift in self.drifts for name in drift.tensors)

    @property
    def serving(self) -> bool:
        return self.verdict in (Verdict.VERIFIED, Verdict.UNVERIFIABLE)
