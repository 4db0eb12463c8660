"""Chooses the GPUs of the engines that a session launches, and how much of each they take."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sglang_bridge.weights.cuda_ipc import gpu_uuid, visible_gpus
from specroll.config import EngineSettings

_STATIC_SHARE = 0.85
"""The share of an engine's memory for weights and cache. The rest is for its activations."""
_ACTIVATION_SHARE = 0.2
"""The share of a GPU for the trainer's activations, if an engine stays awake beside it."""
_MIN_CACHE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class TrainerGpu:
    """The GPU of one trainer rank, with its memory in bytes."""

    uuid: str
    total: int
    free: int
    growth: int
    """What the rank has yet to allocate for good: gradients, Adam's moments and the draft."""

    @classmethod
    def of(cls, parameters: Iterable[Tensor], draft_parameters: int) -> "TrainerGpu | None":
        """Describes the GPU that holds a policy's parameters, or returns None if none does."""
        local = [
            (p.to_local() if isinstance(p, DTensor) else p, p.requires_grad) for p in parameters
        ]
        if not (device := next((p.device for p, _ in local if p.is_cuda), None)):
            return None
        free, total = torch.cuda.mem_get_info(device)
        growth = 3 * sum(p.nbytes for p, is_trained in local if is_trained) + 16 * draft_parameters
        return cls(gpu_uuid(device), total, free, growth)


@dataclass(frozen=True)
class Placement:
    """Where engines run, and with how much memory."""

    gpus: Sequence[str] | None = None
    """The entries of `CUDA_VISIBLE_DEVICES` that they may use. None leaves that to Ray."""
    mem_fraction: float | None = None
    """SGLang's `--mem-fraction-static`, if they may share a GPU with the trainer."""
    is_tight: bool = False
    """Whether the trainer may get less memory than it is expected to need."""


def local_gpus() -> dict[str, str]:
    """Returns the entry of `CUDA_VISIBLE_DEVICES` for each GPU that this process sees, by UUID."""
    uuids = visible_gpus()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return dict(
        zip(uuids, listed.split(",") if listed else map(str, range(len(uuids))), strict=False)
    )


def place(
    engine: EngineSettings,
    weight_bytes: int,
    trainer: Sequence[TrainerGpu],
    gpus: Mapping[str, str],
) -> Placement:
    """Keeps engines off the trainer's GPUs if there are enough others, and otherwise sizes them.

    `gpus` is what `local_gpus` returns, and is empty if another Ray cluster assigns the GPUs.
    """
    if not trainer:
        return Placement()
    used = {gpu.uuid for gpu in trainer}
    spare = [entry for uuid, entry in gpus.items() if uuid not in used]
    if len(spare) >= engine.count * engine.tensor_parallel and not engine.offload:
        return Placement(spare)

    def affordable(gpu: TrainerGpu) -> float:
        activations = 0 if engine.offload else _ACTIVATION_SHARE * gpu.total
        return _STATIC_SHARE * (gpu.free - gpu.growth - activations) / gpu.free

    # SGLang's fraction is of the memory that is free when it starts.
    needed = (weight_bytes / engine.tensor_parallel + _MIN_CACHE_BYTES) / min(
        g.free for g in trainer
    )
    fraction = min(map(affordable, trainer))
    return Placement(None, min(max(fraction, needed), _STATIC_SHARE), is_tight=fraction < needed)
