"""Finds the elements of a target that changed since the last sync, from a copy on the host."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from sglang_bridge.protocol import Shard
from sglang_bridge.weights import host_loops
from sglang_bridge.weights.delta import Delta, as_integers, shard_key
from sglang_bridge.weights.digest import loaded_slices
from sglang_bridge.weights.tensors import Tensors, dtype_named
from sglang_bridge.weights.validate import are_finite

_MAX_SHARE = 0.5
"""A delta with more than this share of a bucket's bytes is slower to apply than the bucket."""
_MAX_ELEMENTS = 2**31
_POSITION_BYTES = 4
_SAMPLES = 2**12


@dataclass(frozen=True)
class Patch:
    """A bucket's deltas. They are right only for an engine whose shards have the `base` digests."""

    tensors: Tensors
    base: Mapping[Shard, str]
    finite: Collection[str]
    """The bucket's tensors that are known to be finite in every engine's dtype."""


class _Copy:
    """Some shards of one dtype, end to end in host memory, as the last sync read them."""

    def __init__(self, shards: list[Shard], pieces: list[Tensor]) -> None:
        self.digests: dict[Shard, str] = {}
        self.is_known_finite = False
        self._flat = torch.cat(pieces).cpu()
        self._keys = torch.tensor([shard_key(shard) for shard in shards])
        self._bounds = torch.tensor([0, *(shard.numel for shard in shards)]).cumsum(0)

    def _is_too_much(self, count: int) -> bool:
        size = count * (_POSITION_BYTES + self._flat.itemsize)
        return size > _MAX_SHARE * self._flat.nbytes or len(self._flat) >= _MAX_ELEMENTS

    def replace(self, pieces: list[Tensor]) -> Delta | None:
        """Takes on each shard's new values, and returns what changed, unless that is too much."""
        if not any(map(host_loops.is_suited, pieces)):
            return self._replace_with_torch(torch.cat(pieces))
        olds, step = self._flat.split([len(one) for one in pieces]), len(self._flat) // _SAMPLES | 1
        sampled = (new[::step] != old[::step] for new, old in zip(pieces, olds, strict=True))
        if self._is_too_much(step * sum(int(differs.sum()) for differs in sampled)):
            torch.cat(pieces, out=self._flat)
            return None
        counts, positions, values = host_loops.overwrite(pieces, olds)
        return Delta(torch.stack([self._keys, torch.tensor(counts)], 1), positions, values)

    def _replace_with_torch(self, flat: Tensor) -> Delta | None:
        differs = flat != self._flat.to(flat.device)
        if self._is_too_much(int(differs.count_nonzero())):
            self._flat.copy_(flat)
            return None
        changed = differs.nonzero()[:, 0]
        changed, values = changed.cpu(), flat[changed].cpu()
        self._flat[changed] = values
        counts = torch.searchsorted(changed, self._bounds).diff()
        positions = changed - self._bounds[:-1].repeat_interleave(counts)
        return Delta(torch.stack([self._keys, counts], 1), positions.int(), values)


class DeltaEncoder:
    """Keeps each slice that some engine holds of the target, once, in the engine's dtype."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Shard, ...], _Copy] = {}
        self._earlier: dict[tuple[Shard, ...], _Copy] = {}

    def begin(self) -> None:
        """Starts a pass over the target. Copies that the last pass had no use for are freed."""
        self._earlier, self._copies = self._copies, {}

    def encode(self, bucket: Tensors, digests: Mapping[Shard, str]) -> Patch | None:
        """Records a bucket's shards, which have these `digests`, and returns how they changed.

        It returns None if the bucket is new, or has changed so much that it should go whole.
        """
        by_dtype = defaultdict(list)
        for shard in digests:
            by_dtype[dtype_named(shard.dtype)].append(shard)
        tensors: Tensors = {}
        base: dict[Shard, str] = {}
        whole: set[str] = set()
        finite = {shard.name for shard in digests}
        for dtype, shards in by_dtype.items():
            pieces = [as_integers(s).flatten() for s in loaded_slices(shards, bucket)]
            copy = self._earlier.pop(tuple(shards), None)
            if copy and (delta := copy.replace(pieces)):
                tensors |= delta.tensors(str(len(self._copies)))
                base |= copy.digests
                unread = [delta.values] if copy.is_known_finite else pieces
                copy.is_known_finite = are_finite(part.view(dtype) for part in unread)
            else:
                whole.update(shard.name for shard in shards)
                copy = copy or _Copy(shards, pieces)
                copy.is_known_finite = False
            if not copy.is_known_finite:
                finite.difference_update(shard.name for shard in shards)
            self._copies[tuple(shards)] = copy
            copy.digests = {shard: digests[shard] for shard in shards}
        # Float32 norms and FP8 scales change throughout, and travel whole beside the deltas.
        tensors |= {name: bucket[name] for name in whole}
        return Patch(tensors, base, finite) if base else None
