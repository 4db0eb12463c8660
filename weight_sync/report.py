"""What a sync found, engine by engine."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

TransportName = Literal["file", "cuda-ipc", "nccl", "gloo"]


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
    drifted: tuple[str, ...] = ()
    """Tensors that had changed behind our back since the last sync, and are now restored."""

    @property
    def serving(self) -> bool:
        return self.verdict in (Verdict.VERIFIED, Verdict.UNVERIFIABLE)
