"""Computes tensor digests, and describes a mismatch between them as a `Drift`.

The trainer and the engine compute digests in the same way, on the tensor's device. Its bytes are
read as a grid of 64-bit words, and only the grid's row sums and column sums go to the host to be
hashed. Wrapping integer sums don't depend on the order of addition, so CPU and CUDA agree. A change
goes unseen only if it cancels in every row and every column, which takes at least four words. This
guards against accidents, not against an adversary.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from sglang_bridge.protocol import Role, Shard
from sglang_bridge.weights.tensors import dtype_named, raw_bytes

MAP_TENSOR = "d2t"
"""The name of a draft's vocabulary map among its tensors."""
_WORDS_PER_ROW = 509  # a prime, so that the grid's columns never line up with a matrix's
_ROW_BYTES = 8 * _WORDS_PER_ROW
_ROWS_IN_CACHE = 512  # so that the second sum need not read memory again


def _summary(tensor: Tensor) -> Tensor:
    """Returns the bytes to hash: the grid's row and column sums, and the bytes that fill no row."""
    raw = raw_bytes(tensor)
    whole = len(raw) - len(raw) % _ROW_BYTES
    if not whole:
        return raw
    if raw.storage_offset() % 8 or raw.data_ptr() % 8:
        raw = raw.clone()
    grid = raw[:whole].view(torch.int64).view(-1, _WORDS_PER_ROW)
    blocks = grid.split(_ROWS_IN_CACHE) if grid.is_cpu else [grid]
    rows, columns = zip(*((block.sum(1), block.sum(0)) for block in blocks), strict=True)
    sums = torch.cat([*rows, torch.stack(columns).sum(0)])
    return torch.cat([sums.view(torch.uint8), raw[whole:]])


def digests(tensors: Iterable[Tensor]) -> list[str]:
    """Returns a hex digest of each tensor's bytes."""
    summaries = [(_summary(t), t.nbytes) for t in tensors]  # a GPU gets all its work at once
    return [xxhash.xxh3_64_hexdigest(s.cpu().numpy().data, seed=size) for s, size in summaries]


def combined_digest(parts: Iterable[str]) -> str:
    """Combines a sequence of digests into one, which depends on their order."""
    return xxhash.xxh3_64_hexdigest("".join(parts).encode())


def loaded_slice(shard: Shard, tensor: Tensor) -> Tensor:
    """Returns what an engine holds in `shard` once it has loaded the checkpoint's `tensor`."""
    piece = (
        tensor.narrow(shard.dim, shard.start, shard.stop - shard.start) if tensor.ndim else tensor
    )
    for shape, stride, offset in shard.views:
        piece = piece.contiguous()
        piece = piece.as_strided(shape, stride, piece.storage_offset() + offset)
    return piece.to(dtype_named(shard.dtype))


@dataclass(frozen=True)
class Drift:
    """How a model in an engine differs from the one that it should hold."""

    role: Role
    tensors: tuple[str, ...]
    """The names of the tensors that differ."""
    is_total: bool
    """Whether every weight differs."""
    equals: str | None = None
    """A description of the earlier model that the engine holds, if it matches one."""
    after_push: bool = False
    """Whether the right model was just pushed, and still differs."""
