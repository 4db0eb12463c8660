"""Packs a bucket of tensors into one buffer or file, and cuts it into tensors again."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import Tensor

from sglang_bridge.protocol import TensorSpec
from sglang_bridge.weights.tensors import Tensors, dtype_named, raw_bytes, specs_of

_ALIGNMENT = 256
_LENGTH_BYTES = 8
_SPECS = TypeAdapter(list[TensorSpec])


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _size(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * dtype_named(spec.dtype).itemsize


def packed_size(specs: Iterable[TensorSpec]) -> int:
    return sum(_aligned(_size(spec)) for spec in specs)


def views(buffer: Tensor, specs: Sequence[TensorSpec]) -> Tensors:
    """Returns the tensors in `specs`, as views into a packed buffer."""
    tensors, start = {}, 0
    for spec in specs:
        raw = buffer[start : start + _size(spec)]
        tensors[spec.name] = raw.view(dtype_named(spec.dtype)).view(spec.shape)
        start += _aligned(len(raw))
    return tensors


def pack(tensors: Tensors, device: torch.device) -> Tensor:
    """Copies tensors into one buffer, because a transfer costs more to start than a copy."""
    specs = specs_of(tensors)
    buffer = torch.empty(packed_size(specs), dtype=torch.uint8, device=device)
    for name, view in views(buffer, specs).items():
        view.copy_(tensors[name])
    return buffer


def write_file(path: Path, tensors: Tensors) -> None:
    """Writes the length of a header, the header with the tensors' specs, and the packed tensors.

    An existing file is overwritten in place, which is several times faster than filling new pages.
    """
    specs = specs_of(tensors)
    header = _SPECS.dump_json(specs)
    start = _aligned(_LENGTH_BYTES + len(header))
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.truncate(start + packed_size(specs))
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for tensor in tensors.values():
            file.seek(start)
            start += _aligned(file.write(raw_bytes(tensor).cpu().numpy().data))


def map_file(path: Path) -> Tensors:
    """Memory-maps what `write_file` wrote. Raises `ValueError` for any other file."""
    try:
        mapped = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8)
        end = _LENGTH_BYTES + int(mapped[:_LENGTH_BYTES].view(torch.int64))
        specs = _SPECS.validate_json(mapped[_LENGTH_BYTES:end].numpy().tobytes())
        return views(mapped[_aligned(end) :], specs)
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"{path} cannot be read as staged weights ({type(error).__name__})"
        ) from None
