"""Follows checkpoint tensors through a loader's views, copies and concatenations."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from sglang_bridge.protocol import Geometry, Shard, TensorSpec
from sglang_bridge.tracing.memory import geometry_of, storage_of
from sglang_bridge.weights.tensors import dtype_name, dtype_named

aten = torch.ops.aten


def _corner(shape: Sequence[int], view: Geometry) -> list[int] | None:
    """Returns where `view` starts in a contiguous tensor of `shape`, if it is a box within it."""
    sizes, strides, offset = view
    if len(sizes) != len(shape):
        return None
    corner = []
    for dim, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        step = math.prod(shape[dim + 1 :])
        start, offset = divmod(offset, step)
        if (size > 1 and stride != step) or start + size > shape[dim]:
            return None
        corner.append(start)
    return corner


@dataclass(frozen=True)
class Slice:
    """Elements of one checkpoint tensor, with their values unchanged."""

    spec: TensorSpec
    dtypes: tuple[torch.dtype, ...]
    """The tensor's dtype, and each one that it was converted to."""
    steps: tuple[Geometry, ...] = ()

    @property
    def names(self) -> frozenset[str]:
        return frozenset({self.spec.name})

    def then(self, view: Tensor) -> "Slice":
        """Returns the part of this slice that `view` of its contiguous memory holds."""
        size = math.prod(self.steps[-1][0] if self.steps else self.spec.shape)
        if view.is_contiguous() and view.numel() == size:
            return self
        return replace(self, steps=(*self.steps, geometry_of(view)))

    def shard(self, dtype: torch.dtype) -> Shard | None:
        """Describes this slice as a `dtype` parameter holds it, unless it is rounded on the way."""
        if not set(self.dtypes[1:]) <= {dtype, torch.float32, torch.float64}:
            return None
        shape = self.spec.shape
        fields: dict[str, Any] = {"dim": 0, "start": 0, "stop": shape[0] if shape else 0}
        if len(self.steps) == 1 and (corner := _corner(shape, self.steps[0])):
            sizes = self.steps[0][0]
            dim, *others = [d for d in range(len(shape)) if sizes[d] != shape[d]]
            if not others:
                fields = {"dim": dim, "start": corner[dim], "stop": corner[dim] + sizes[dim]}
                return Shard(
                    name=self.spec.name, full_shape=shape, dtype=dtype_name(dtype), **fields
                )
        fields["views"] = self.steps
        return Shard(name=self.spec.name, full_shape=shape, dtype=dtype_name(dtype), **fields)


@dataclass(frozen=True)
class Computed:
    """Values that a loader has computed from the checkpoint tensors `names`."""

    names: frozenset[str]


@dataclass(frozen=True)
class _Concatenation:
    parts: Sequence[Tensor]
    dim: int
    shape: tuple[int, ...]
    names: frozenset[str]


class Origins:
    """Knows which checkpoint tensor each allocation holds. These allocations have no data."""

    def __init__(self) -> None:
        self._origins: dict[StorageWeakRef, Slice | Computed | _Concatenation] = {}
        self.groups: set[frozenset[str]] = set()
        """Checkpoint tensors that the loader combines, so that it must get them in one call."""

    def stand_in(self, spec: TensorSpec) -> Tensor:
        """Returns a tensor without data, for the loader to take as the checkpoint's."""
        tensor = torch.empty(spec.shape, dtype=dtype_named(spec.dtype), device="meta")
        self._origins[storage_of(tensor)] = Slice(spec, (tensor.dtype,))
        return tensor

    def names_in(self, tensors: Iterable[Tensor]) -> frozenset[str]:
        """Returns the checkpoint tensors that `tensors` come from."""
        origins = (self._origins.get(storage_of(tensor)) for tensor in tensors)
        return frozenset().union(*(origin.names for origin in origins if origin))

    def pieces(
        self, destination: Tensor, source: Tensor
    ) -> Iterator[tuple[Tensor, Slice | Computed | None]]:
        """Yields each part of `destination` with what a copy of `source` puts there.

        None stands for values that are not the checkpoint's, such as padding.
        """
        origin = self._origins.get(storage_of(source))
        is_same_size = destination.numel() == source.numel()
        if isinstance(origin, Slice) and is_same_size and source.dtype == origin.dtypes[-1]:
            yield destination, origin.then(source)
        elif (
            isinstance(origin, _Concatenation)
            and destination.shape == source.shape
            and (corner := _corner(origin.shape, geometry_of(source)))
        ):
            yield from self._parts(destination, origin, corner)
        else:
            yield destination, Computed(origin.names) if origin else None

    def _parts(
        self, destination: Tensor, whole: _Concatenation, corner: list[int]
    ) -> Iterator[tuple[Tensor, Slice | Computed | None]]:
        dim, end = whole.dim, 0
        for part in whole.parts:
            start, end = end, end + part.shape[dim]
            low, high = max(start, corner[dim]), min(end, corner[dim] + destination.shape[dim])
            if low < high:
                box = [
                    slice(at, at + size) for at, size in zip(corner, destination.shape, strict=True)
                ]
                box[dim] = slice(low - start, high - start)
                into = destination.narrow(dim, low - corner[dim], high - low)
                yield from self.pieces(into, part[tuple(box)])

    def _origin_of(
        self, op: Any, args: Any, result: Tensor, names: frozenset[str]
    ) -> Slice | Computed | _Concatenation:
        if op in (aten.clone.default, aten._to_copy.default):
            # The copy's memory holds the source's elements in the order of the copy's strides.
            order = sorted(range(result.ndim), key=result.stride().__getitem__, reverse=True)
            (_, piece), *others = self.pieces(args[0].permute(order), args[0].permute(order))
            if isinstance(piece, Slice) and not others:
                changed = (result.dtype,) * (result.dtype != piece.dtypes[-1])
                return replace(piece, dtypes=piece.dtypes + changed)
        elif op is aten.cat.default and all(part.dtype == result.dtype for part in args[0]):
            dim = (args[1] if len(args) > 1 else 0) % result.ndim
            parts = [part for part in args[0] if part.numel()]
            return _Concatenation(parts, dim, tuple(result.shape), names)
        return Computed(names)

    def run(
        self, op: Any, args: Any, kwargs: Any, written: Sequence[Tensor], names: frozenset[str]
    ) -> Any:
        """Runs an op that reads the checkpoint tensors `names`, and records its results."""
        if len(names) > 1:
            self.groups.add(names)
        if written:
            self._origins |= {storage_of(tensor): Computed(names) for tensor in written}
            return written[0]
        if op.is_view:
            return op(*args, **kwargs)
        on_meta = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        result = op(*on_meta[0], **on_meta[1] | ({"device": "meta"} if "device" in kwargs else {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and storage_of(tensor) not in self._origins:
                self._origins[storage_of(tensor)] = self._origin_of(op, args, tensor, names)
        return result
