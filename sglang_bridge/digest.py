"""Digests and checks, computed alike by the trainer and the engine."""

from collections.abc import Iterable, Mapping

import torch
import xxhash
from torch import Tensor

from sglang_bridge.protocol import Shard


def digest(tensor: Tensor) -> str:
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return xxhash.xxh3_64_hexdigest(raw.numpy().data)


def expected_digest(shard: Shard, tensor: Tensor) -> str:
    """The digest of `shard` in an engine that has loaded the checkpoint tensor `tensor`."""
    piece = tensor.narrow(shard.dim, shard.start, shard.stop - shard.start)
    return digest(piece.to(getattr(torch, shard.dtype)))


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
            return name
    return None


def misfit(tensors: Mapping[str, Tensor], shards: Iterable[Shard], *, complete: bool) -> str | None:
    """Why `tensors` are not the model made of `shards`. `complete`: it has no other parameters."""
    shapes = {shard.name: shard.full_shape for shard in shards}
    for name, tensor in tensors.items():
        if name in shapes and tuple(tensor.shape) != shapes[name]:
            return f"{name} has shape {tuple(tensor.shape)}, but the engine's has {shapes[name]}"
        if name not in shapes and complete:
            return f"the engine has no tensor of its own named {name}"
    if missing := sorted(shapes.keys() - tensors.keys()):
        return f"{len(missing)} of its tensors are missing, the first being {missing[0]}"
    return None
