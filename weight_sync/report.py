"""The result of a sync for each engine."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from sglang_bridge.protocol import Layout
from sglang_bridge.weights.digest import Drift

TransportName = Literal["file", "cuda-ipc", "nccl", "gloo"]


def abbreviated(names: Sequence[str]) -> str:
    """Lists the first few tensor names for a message, and counts the rest."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def describe_opaque(layouts: Iterable[Layout]) -> str:
    """Names the tensors that cannot be compared with a trainer's, and says why. It may be empty."""
    by_reason = defaultdict(list)
    for layout in layouts:
        for name, reason in layout.reasons.items():
            by_reason[reason].append(name)
    return "; ".join(
        f"{abbreviated(names)} cannot be compared ({reason})" for reason, names in by_reason.items()
    )


class Verdict(StrEnum):
    """Whether an engine holds the trainer's weights after a sync."""

    VERIFIED = "verified"
    """Every synced tensor, on every rank, equals the trainer's."""
    UNVERIFIABLE = "unverifiable"
    """Nothing differs, but some tensors (repacked ones, say) cannot be compared, or none can."""
    WRONG = "wrong"
    """The engine holds other weights than the trainer's, and is paused."""
    FAILED = "failed"
    """The engine hung, died, or could not take this model."""


@dataclass(frozen=True)
class EngineReport:
    """The result of one sync for one engine."""

    url: str
    """The engine's URL."""
    verdict: Verdict
    """Whether the engine holds the trainer's weights."""
    problem: str | None = None
    """Why the engine is not verified, or None if it is."""
    transport: TransportName | None = None
    """The transport that carried the weights, or None if nothing was sent."""
    pause_s: float = 0.0
    """How long the sync paused generation, in seconds."""
    drifts: tuple[Drift, ...] = ()
    """What had changed in the engine since the last sync, or still differs after this push.

    If the engine is serving, this sync has restored them, except in a draft that it was not given.
    """
    restarted: bool = False
    """Whether the engine has restarted since it was last in service."""
    has_digests: bool = True
    """Whether the engine can report digests, which takes the plugin."""
    had_stale_cache: bool = False
    """Whether another client had left an earlier target's prefix cache, which this sync flushed."""
    synced_draft: bool = False
    """Whether the verdict covers a draft, which may be MTP layers."""
    sent_bytes: int = 0
    """The bytes of weights and deltas that an engine with the plugin was sent."""
    overhead_s: float = 0.0
    """About how long the engine took over digests and the draft, which a bare push is spared."""

    @property
    def drifted(self) -> tuple[str, ...]:
        """The tensors in `drifts`, each as `role:name`."""
        return tuple(f"{drift.role}:{name}" for drift in self.drifts for name in drift.tensors)

    @property
    def serving(self) -> bool:
        """Whether the engine may be sampled from: it is verified or unverifiable."""
        return self.verdict in (Verdict.VERIFIED, Verdict.UNVERIFIABLE)
