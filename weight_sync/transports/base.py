"""The transports of an engine that has the plugin, behind one interface."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from sglang_bridge.protocol import Rank, Role, WeightBucket
from sglang_bridge.weights.tensors import Tensors
from weight_sync.report import TransportName

LoadBucket = Callable[[WeightBucket], Awaitable[object]]
"""Pauses the engine, and has it load the parcel."""


class Transport(Protocol):
    async def send(self, role: Role, bucket: Tensors, load_bucket: LoadBucket) -> None: ...

    async def flush(self) -> list[WeightBucket]: ...


class StreamingTransport:
    async def flush(self) -> list[WeightBucket]:
        return []


NEEDS: dict[TransportName, str] = {
    "cuda-ipc": "weights on one of the engine's GPUs, which all its ranks see",
    "file": "a SPECROLL_STAGING_DIR that engine and trainer both see, with room for the model",
    "nccl": "trainer and engine on GPUs, and not on the same one",
    "gloo": "nothing",
}


def usable_transports(
    gpu: str | None, ranks: Sequence[Rank], *, shares_folder: bool
) -> list[TransportName]:
    """The best comes first. `gpu` is the one that holds the trainer's weights."""
    possible: dict[TransportName, bool] = {
        "cuda-ipc": all(gpu in rank.visible_gpus for rank in ranks)
        and any(gpu == rank.gpu for rank in ranks),
        "file": shares_folder,
        "nccl": gpu is not None and all(rank.gpu not in (None, gpu) for rank in ranks),
        "gloo": True,
    }
    return [name for name, works in possible.items() if works]
