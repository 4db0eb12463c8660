"""Chooses the GPUs of the engines that a session launches, and how much of each they take."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sglang_bridge.weights.cuda_ipc import gpu_uuid, visible_gpus
from specroll.config.settings import EngineSettings

_ACTIVATION_SHARE = 0.2
"""The share of a GPU for the trainer's activations, if an engine stays awake beside it."""
_MIN_CACHE_BYTES = 2 * 2**30
_MAX_FRACTION = 0.95
_SGLANG_RESERVE_BYTES, _SGLANG_RESERVE_SHARE = 10 * 2**30, 1 / 8
"""Left to itself, SGLang keeps at least the smaller of these free, beside weights and cache."""
_MARGIN_BYTES = 4 * 2**30
"""What an engine with GPUs of its own keeps free beyond the estimate of its needs."""


@dataclass(frozen=True)
class TrainerGpu:
    """The GPU of one trainer rank, with its memory in bytes."""

    uuid: str
    total: int
    free: int
    growth: int
    """What the rank has yet to allocate for good: gradients, Adam's moments and the draft."""
    transient: int = 0
    """What a training step needs for the whole embedding and head, if they are sharded."""

    @classmethod
    def of(cls, parameters: Iterable[Tensor], draft_parameters: int) -> "TrainerGpu | None":
        """Describes the GPU that holds a policy's parameters, or returns None if none does."""
        whole = list(parameters)
        local = [p.to_local() if isinstance(p, DTensor) else p for p in whole]
        if not (device := next((p.device for p in local if p.is_cuda), None)):
            return None
        free, total = torch.cuda.mem_get_info(device)
        trained = sum(part.nbytes for part, p in zip(local, whole, strict=True) if p.requires_grad)
        # No two parameters are larger than the embedding and the head.
        gathered = 2 * max((p.numel() for p in whole if isinstance(p, DTensor)), default=0)
        draft = 16 * draft_parameters + 2 * gathered if draft_parameters else 0  # with its copies
        # FSDP2 holds them and their gradients in 16 bits, and reduces the gradients in 32.
        return cls(gpu_uuid(device), total, free, 3 * trained + draft, (2 + 2 + 4) * gathered)


@dataclass(frozen=True)
class Placement:
    """Where engines run, and with how much memory."""

    gpus: Sequence[str] | None = None
    """The entries of `CUDA_VISIBLE_DEVICES` that they may use. None leaves that to Ray."""
    mem_fraction: float | None = None
    """SGLang's `--mem-fraction-static`, unless its own choice leaves enough free."""
    is_tight: bool = False
    """Whether the trainer may get less memory than it is expected to need."""
    max_requests: int | None = None
    """How many requests each may run at once, if its memory was estimated."""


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
    working_bytes: Mapping[int, int],
    trainer: Sequence[TrainerGpu],
    gpus: Mapping[str, str],
) -> Placement:
    """Keeps engines off the trainer's GPUs if there are enough others, and sizes them.

    `working_bytes` is what an engine needs beside weights and cache, by its limit on requests.
    `gpus` is what `local_gpus` returns, and is empty if another Ray cluster assigns the GPUs.
    """
    if not trainer:
        return Placement()
    used = {gpu.uuid for gpu in trainer}
    spare = [entry for uuid, entry in gpus.items() if uuid not in used]
    is_alone = len(spare) >= engine.count * engine.tensor_parallel and not engine.offload

    def left_on(gpu: TrainerGpu) -> float:
        step = 0 if engine.offload else gpu.transient + _ACTIVATION_SHARE * gpu.total
        return gpu.free - gpu.growth - step

    # SGLang's fraction is of the memory that is free when it starts.
    free = min(gpu.total if is_alone else gpu.free for gpu in trainer)
    budget = free - _MARGIN_BYTES if is_alone else min(map(left_on, trainer))
    weights = weight_bytes / engine.tensor_parallel
    # More requests are of no use without the cache for them, so that gets half of the rest.
    fitting = (count for count, size in working_bytes.items() if size <= (budget - weights) / 2)
    requests = max(fitting, default=min(working_bytes))
    working = working_bytes[requests]
    if is_alone and working <= min(_SGLANG_RESERVE_BYTES, _SGLANG_RESERVE_SHARE * free):
        return Placement(spare, max_requests=requests)
    static, needed = budget - working, weights + _MIN_CACHE_BYTES
    fraction = min(max(static, needed) / free, _MAX_FRACTION)
    is_tight = static < needed and not is_alone
    return Placement(spare if is_alone else None, fraction, is_tight, requests)
