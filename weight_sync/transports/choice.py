from collections.abc import Sequence

from sglang_bridge.protocol import Rank
from weight_sync.report import TransportName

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
