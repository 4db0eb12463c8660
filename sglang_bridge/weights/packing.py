"""Packs a bucket of tensors into one buffer or file, and cuts it into tensors again."""

import math
import mmap
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import Tensor

from sglang_bridge.environment import SHARED_MEMORY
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


def _copy(tensors: Tensors, places: Tensors) -> None:
    for name, place in places.items():
        place.copy_(tensors[name].detach())


def pack(tensors: Tensors, device: torch.device) -> Tensor:
    """Copies tensors into one buffer, because a transfer costs more to start than a copy."""
    specs = specs_of(tensors)
    buffer = torch.empty(packed_size(specs), dtype=torch.uint8, device=device)
    _copy(tensors, views(buffer, specs))
    return buffer


class StagedFile:
    """A file with the length of a header, the header with the tensors' specs, and the tensors.

    In shared memory, it stays mapped from one sync to the next, since mapping takes longer than a
    copy. Elsewhere, a mapping could show old data, or kill its process when the disk is full.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapped: Tensor | None = None
        self._state: tuple[int, int] | None = None
        self.is_newly_mapped = False
        """Whether the last `read` made a mapping, whose pages have yet to be read in."""

    def _is_as_it_was(self) -> bool:
        """Returns whether the file is in shared memory, with the inode and size of its last use."""
        stat, earlier = self.path.stat(), self._state
        self._state = (stat.st_ino, stat.st_size)
        return earlier == self._state and stat.st_dev == SHARED_MEMORY.stat().st_dev

    def write(self, tensors: Tensors) -> None:
        """Overwrites the file in place, which is several times faster than filling new pages."""
        specs = specs_of(tensors)
        described = _SPECS.dump_json(specs)
        header = len(described).to_bytes(_LENGTH_BYTES, "little") + described
        start = _aligned(len(header))
        size = start + packed_size(specs)
        with open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "wb") as file:
            has_pages = os.fstat(file.fileno()).st_blocks * 512 >= size
            file.truncate(size)
            file.write(header)
            if self._is_as_it_was() and has_pages:
                if self._mapped is None:
                    pages = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
                    self._mapped = torch.frombuffer(pages, dtype=torch.uint8)
                _copy(tensors, views(self._mapped[start:], specs))
                return
            self._mapped = None
            for tensor in tensors.values():
                file.seek(start)
                start += _aligned(file.write(raw_bytes(tensor).cpu().numpy().data))

    def read(self) -> Tensors:
        """Memory-maps what `write` wrote. Raises `ValueError` for any other file."""
        self.is_newly_mapped = False
        try:
            # A page that a loader has written to is private, and no longer follows the file.
            if not self._is_as_it_was() or self._mapped is None or self._mapped._version:
                self.is_newly_mapped, size = True, self.path.stat().st_size
                self._mapped = torch.from_file(str(self.path), False, size, dtype=torch.uint8)
            end = _LENGTH_BYTES + int(self._mapped[:_LENGTH_BYTES].view(torch.int64))
            specs = _SPECS.validate_json(self._mapped[_LENGTH_BYTES:end].numpy().tobytes())
            return views(self._mapped[_aligned(end) :], specs)
        except (OSError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"{self.path} cannot be read as staged weights ({type(error).__name__})"
            ) from None
