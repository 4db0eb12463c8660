"""The interface of the transports to an engine with the plugin, and the choice among them."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Protocol

from sglang_bridge.protocol import Rank, Role, WeightBucket
from sglang_bridge.weights.tensors import Tensors
from weight_sync.report import TransportName

REQUIREMENTS: dict[TransportName, str] = {
    "cuda-ipc": "weights on one of the engine's GPUs, which all its ranks see",
    "file": "a SPECROLL_STAGING_DIR that engine and trainer both see, with space for the model",
    "nccl": "trainer and engine on GPUs, and not on the same one",
    "gloo": "nothing",
}
"""What each transport needs, for error messages."""

LoadBucket = Callable[[WeightBucket], Awaitable[object]]
"""A callback that pauses the engine, and has it load one bucket."""


class Transport(Protocol):
    """Moves buckets of tensors to one engine during one sync."""

    async def send(self, role: Role, bucket: Tensors, load_bucket: LoadBucket) -> None:
        """Sends a bucket, and has it loaded through `load_bucket` or keeps it for `flush`."""

    async def flush(self) -> list[WeightBucket]:
        """Returns the buckets that were sent and have yet to be loaded, once they are ready."""
        return []


def usable_transports(
    gpu: str | None,
    ranks: Sequence[Rank],
    *,
    shares_folder: bool,
    is_idle: bool = False,
    unreliable: Collection[TransportName] = (),
) -> list[TransportName]:
    """Returns the transports that can reach an engine with these ranks, best first.

    `gpu` is the UUID of the GPU that holds the trainer's weights, or None if they are on the CPU.
    Files give the shortest pause, and NCCL the shortest sync, which is all that matters if the
    engine `is_idle`. The `unreliable` transports come last, and so are used only by name.
    """
    possible: dict[TransportName, bool] = {
        "cuda-ipc": all(gpu in rank.visible_gpus for rank in ranks)
        and any(gpu == rank.gpu for rank in ranks),
        "file": shares_folder,
        "nccl": gpu is not None and all(rank.gpu not in (None, gpu) for rank in ranks),
        "gloo": True,
    }
    usable = [name for name, works in possible.items() if works]
    return sorted(usable, key=lambda name: (name in unreliable, not (is_idle and name == "nccl")))
