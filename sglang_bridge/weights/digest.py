"""Computes tensor digests, and describes a mismatch between them as a `Drift`.

The trainer and the engine compute digests in the same way, on the tensor's device. Its bytes are
read as a grid of 64-bit words, and only the grid's row sums and column sums go to the host to be
hashed. Wrapping integer sums don't depend on the order of addition, so CPU and CUDA agree. A change
goes unseen only if it cancels in every row and every column, which takes at least four words. This
guards against accidents, not against an adversary.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from sglang_bridge.protocol import Digests, Role, Shard
from sglang_bridge.weights import host_loops
from sglang_bridge.weights.tensors import Tensors, dtype_named, in_batches, raw_bytes
from specroll_core.proposal import GATE_TENSOR

MAP_TENSOR = "d2t"
"""The name of a draft's vocabulary map among its tensors."""
BESIDE_WEIGHTS = {MAP_TENSOR, GATE_TENSOR}
"""The tensors of a draft that SGLang's model does not hold."""
_WORDS_PER_ROW = 509  # a prime, so that the grid's columns never line up with a matrix's
_ROW_BYTES = 8 * _WORDS_PER_ROW
_STACK_BYTES = 128 * 2**20


def _is_aligned(tensor: Tensor) -> bool:
    return not (tensor.storage_offset() * tensor.itemsize % 8 or tensor.data_ptr() % 8)


def _as_grids(alike: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each tensor's grid of words, and its bytes that fill no row."""
    raw = raw_bytes(torch.stack(alike) if len(alike) > 1 else alike[0])
    if not _is_aligned(raw):
        raw = raw.clone()
    size = alike[0].nbytes
    raw, whole = raw.view(len(alike), size), size - size % _ROW_BYTES
    if not whole:
        return raw[:, :0], raw
    words = (raw[:, :whole] if len(alike) > 1 else raw[0, :whole]).view(torch.int64)
    return words.view(len(alike), -1, _WORDS_PER_ROW), raw[:, whole:]


def _summary(grids: Tensor, rest: Tensor) -> Tensor:
    """Returns a row of bytes to hash for each tensor: its grid's sums, and what fills no row."""
    if not grids.numel():
        return rest
    return torch.cat([torch.cat([grids.sum(2), grids.sum(1)], 1).view(torch.uint8), rest], 1)


def _stackable(batch: list[Tensor]) -> Iterable[list[int]]:
    """Groups the indices of tensors to sum together. A GPU copies faster than it starts kernels."""
    groups = defaultdict(list)
    for index, tensor in enumerate(batch):
        is_alone = tensor.is_cpu or tensor.nbytes % 8 or tensor.nbytes > _STACK_BYTES // 4
        groups[index if is_alone else (tensor.device, tensor.dtype, tensor.shape)].append(index)
    return groups.values()


def is_read_in_place(tensor: Tensor) -> bool:
    """Returns whether `host_digests` can take a tensor."""
    return host_loops.is_suited(tensor) and _is_aligned(tensor) and tensor.nbytes >= _ROW_BYTES


def host_digests(tensors: Sequence[Tensor], changes: Sequence[host_loops.Change] = ()) -> list[str]:
    """Returns `digests(tensors)`. With a change to each, it writes and reads back in one pass."""
    parts = [_as_grids([tensor]) for tensor in tensors]
    grids = [stacked[0] for stacked, _ in parts]
    summed = host_loops.sums_after(grids, changes) if changes else host_loops.grid_sums(grids)
    return [
        xxhash.xxh3_64_hexdigest(sums.tobytes() + rest.numpy().tobytes(), seed=tensor.nbytes)
        for tensor, (_, rest), sums in zip(tensors, parts, summed, strict=True)
    ]


def digests(tensors: Iterable[Tensor]) -> list[str]:
    """Returns a hex digest of each tensor's bytes. It waits for each device only once."""
    sizes: list[int] = []
    found: dict[int, str] = {}
    pending: dict[torch.device, list[tuple[list[int], Tensor]]] = defaultdict(list)
    for batch in in_batches(tensors, _STACK_BYTES):
        on_host = {}
        for group in _stackable(batch):
            alike = [batch[index] for index in group]
            indices = [len(sizes) + index for index in group]
            if alike[0].is_cpu and is_read_in_place(dense := alike[0].contiguous()):
                on_host[indices[0]] = dense
            else:
                grids, rest = _as_grids(alike)
                pending[rest.device].append((indices, _summary(grids, rest)))
        sizes += [tensor.nbytes for tensor in batch]
        found.update(zip(on_host, host_digests(list(on_host.values())), strict=True))
    for groups in pending.values():
        data, start = torch.cat([rows.flatten() for _, rows in groups]).cpu().numpy().data, 0
        for indices, rows in groups:
            for index in indices:
                summary = data[start : (start := start + rows.shape[1])]
                found[index] = xxhash.xxh3_64_hexdigest(summary, seed=sizes[index])
    return [found[index] for index in range(len(sizes))]


def combined_digest(parts: Iterable[str]) -> str:
    """Combines a sequence of digests into one, which depends on their order."""
    return xxhash.xxh3_64_hexdigest("".join(parts).encode())


def summary_of(model: Digests) -> str:
    """Returns one digest of all that an engine reports about a model."""
    return combined_digest([*model.shards, *model.opaque.values(), *model.stale])


def loaded_slice(shard: Shard, tensor: Tensor) -> Tensor:
    """Returns what an engine holds in `shard` once it has loaded the checkpoint's `tensor`."""
    piece = (
        tensor.narrow(shard.dim, shard.start, shard.stop - shard.start) if tensor.ndim else tensor
    )
    for shape, stride, offset in shard.views:
        piece = piece.contiguous()
        piece = piece.as_strided(shape, stride, piece.storage_offset() + offset)
    return piece.to(dtype_named(shard.dtype))


def loaded_slices(shards: Sequence[Shard], tensors: Tensors) -> Iterator[Tensor]:
    """Yields the `loaded_slice` of each shard."""
    viewed = {shard.name for shard in shards if shard.views}
    tensors = tensors | {name: tensors[name].contiguous() for name in viewed}  # not once per view
    return (loaded_slice(shard, tensors[shard.name]) for shard in shards)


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
    is_left_alone: bool = False
    """Whether it is a draft that the sync was not given, and so has not restored."""
