"""Digests, computed alike by the trainer and the engine, on the tensor's own device.

A tensor's bytes are read as a grid of 64-bit words, and only the grid's row sums and column sums
go to the host to be hashed. Wrapping integer sums don't depend on the order of addition, so CPU and
CUDA agree. A change goes unseen only if it cancels in every row and every column, which takes at
least four words. This guards against accidents, not against an adversary.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from sglang_bridge.protocol import Role, Shard
from sglang_bridge.weights.tensors import dtype_named, raw_bytes

_WORDS_PER_ROW = 509  # a prime, so that the grid's columns never line up with a matrix's
_ROW_BYTES = 8 * _WORDS_PER_ROW
_ROWS_IN_CACHE = 512  # so that the second sum need not read memory again


def _summary(tensor: Tensor) -> Tensor:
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
    summaries = [(_summary(t), t.nbytes) for t in tensors]  # a GPU gets all its work at once
    return [xxhash.xxh3_64_hexdigest(s.cpu().numpy().data, seed=size) for s, size in summaries]


def combined_digest(parts: Iterable[str]) -> str:
    """One digest for a sequence of them."""
    return xxhash.xxh3_64_hexdigest("".join(parts).encode())


def as_held(shard: Shard, tensor: Tensor) -> Tensor:
    """What an engine holds in `shard` once it has loaded the checkpoint tensor `tensor`."""
    piece = tensor.narrow(shard.dim, shard.start, shard.stop - shard.start)
    return piece.to(dtype_named(shard.dtype))


MAP_TENSOR = "d2t"


@dataclass(frozen=True)
class Drift:
    """How a model in an engine differs from the one that it should hold."""

    role: Role
    tensors: tuple[str, ...]
    is_total: bool
    """Every weight differs."""
    equals: str | None = None
    """Names the earlier model that it is, if it is one."""
    after_push: bool = False
    """The right model was just pushed, and did not arrive."""
