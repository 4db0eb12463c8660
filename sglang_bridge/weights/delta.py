"""The format of a delta: the positions and new values of the elements that changed in some shards.

A delta is three tensors with reserved names, so every transport carries it as it does weights. It
holds values and not differences, so that applying it twice, or after a failure, does no harm.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from sglang_bridge.protocol import Shard
from sglang_bridge.weights import host_loops
from sglang_bridge.weights.digest import host_digests, is_read_in_place
from sglang_bridge.weights.host_loops import Change
from sglang_bridge.weights.tensors import Tensors

_PREFIX = "specroll.delta."
_PARTS = ("table", "positions", "values")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def shard_key(shard: Shard) -> int:
    """Returns the number by which a delta refers to a shard. It fits into an `int64`."""
    return xxhash.xxh3_64_intdigest(shard.model_dump_json().encode()) >> 1


def as_integers(tensor: Tensor) -> Tensor:
    """Views a tensor's bits, for which all ops exist, and in which 0.0 and -0.0 differ."""
    return tensor.view(_INTEGERS[tensor.itemsize])


@dataclass(frozen=True)
class Delta:
    """The changes to shards of one dtype."""

    table: Tensor
    """One row for each shard: its `shard_key`, and how many of its elements changed."""
    positions: Tensor
    """Each element's index in its flattened shard, as `int32`, in the table's order."""
    values: Tensor

    def tensors(self, label: str) -> Tensors:
        """Returns the tensors to send. `label` must be unique within a push."""
        return {f"{_PREFIX}{label}.{part}": getattr(self, part) for part in _PARTS}

    def by_shard(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields each shard's key, positions and values."""
        keys, counts = self.table.t().tolist()
        return zip(keys, self.positions.split(counts), self.values.split(counts), strict=True)


def separate(tensors: Tensors) -> tuple[Tensors, list[Delta]]:
    """Splits what an engine received into whole tensors and deltas."""
    labels = dict.fromkeys(name.rpartition(".")[0] for name in tensors if name.startswith(_PREFIX))
    deltas = [Delta(*(tensors[f"{label}.{part}"] for part in _PARTS)) for label in labels]
    return {name: t for name, t in tensors.items() if not name.startswith(_PREFIX)}, deltas


def apply(changes: Iterable[Change]) -> None:
    """Takes the live memory of shards, each with positions and the values to write there."""
    on_host = []
    for view, positions, values in changes:
        bits, new = as_integers(view), as_integers(values).to(view.device)
        if host_loops.is_suited(view):
            on_host.append((bits, positions.cpu(), new))
        else:
            # A damaged position must show in the digests. Out of range, it would end the process.
            bits.put_(positions.to(view.device).long().clamp_(0, view.numel() - 1), new)
    host_loops.put(on_host)


def apply_and_digest(changes: Mapping[int, Change]) -> dict[int, str]:
    """Applies changes in host memory, and returns the digests that the same pass could read."""
    apply(change for change in changes.values() if not is_read_in_place(change[0]))
    large = {
        key: (as_integers(view), positions, as_integers(values))
        for key, (view, positions, values) in changes.items()
        if is_read_in_place(view)
    }
    found = host_digests([bits for bits, _, _ in large.values()], list(large.values()))
    return dict(zip(large, found, strict=True))
