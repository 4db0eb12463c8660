"""The transports of an engine that has the plugin, behind one interface."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from sglang_bridge.protocol import Parcel, Rank, Role
from sglang_bridge.weights.tensors import Tensors
from weight_sync.report import TransportName

Deliver = Callable[[Parcel], Awaitable[object]]
"""Pauses the engine, and has it load the parcel."""


class Carrier(Protocol):
    async def carry(self, role: Role, bucket: Tensors, deliver: Deliver) -> None: ...

    async def undelivered(self) -> list[Parcel]: ...


class Streaming:
    async def undelivered(self) -> list[Parcel]:
        return []


NEEDS: dict[TransportName, str] = {
    "cuda-ipc": "weights on one of the engine's GPUs, which all its ranks see",
    "file": "a SPECROLL_STAGING_DIR that engine and trainer both see, with room for the model",
    "nccl": "trainer and engine on GPUs, and not on the same one",
    "gloo": "nothing",
}


def usable(gpu: str | None, ranks: Sequence[Rank], *, shares_folder: bool) -> list[TransportName]:
    """The best comes first. `gpu` is the one that holds the trainer's weights."""
    possible: dict[TransportName, bool] = {
        "cuda-ipc": all(gpu in rank.visible_gpus for rank in ranks)
        and any(gpu == rank.gpu for rank in ranks),
        "file": shares_folder,
        "nccl": gpu is not None and all(rank.gpu not in (None, gpu) for rank in ranks),
        "gloo": True,
    }
    return [name for name, works in possible.items() if works]
