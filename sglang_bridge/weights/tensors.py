"""Converts tensors to bytes and to wire descriptions, for both ends of a transfer."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from sglang_bridge.protocol import TensorSpec

Tensors = dict[str, Tensor]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """Returns the dtype that `dtype_name` gave this name, or raises `ValueError`."""
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"{name} is not a dtype")
    return dtype


def raw_bytes(tensor: Tensor) -> Tensor:
    """Returns a tensor's data as flat `uint8`, which is a view if the tensor is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    # A lone element counts as contiguous whatever its stride, which `view` does not accept.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def in_batches(tensors: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Yields runs of tensors, each of which ends with the one that takes it to `limit` bytes."""
    batch, size = [], 0
    for tensor in tensors:
        batch.append(tensor)
        if (size := size + tensor.nbytes) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def specs_of(tensors: Tensors) -> list[TensorSpec]:
    """Returns each tensor's name, dtype and shape, in order."""
    return [
        TensorSpec(name=name, dtype=dtype_name(tensor.dtype), shape=tuple(tensor.shape))
        for name, tensor in tensors.items()
    ]
