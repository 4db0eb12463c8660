"""The interface of a weight source, and the grouping of its tensors into buckets."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor

from sglang_bridge.protocol import TargetModelInfo
from sglang_bridge.weights.digest import combined_digest
from sglang_bridge.weights.tensors import Tensors
from sglang_bridge.weights.validate import WeightMismatchError, peaks

Named = tuple[str, Tensor]


@runtime_checkable
class PushedDraft(Protocol):
    """A draft of any kind, which is pushed whole."""

    def tensors(self) -> Tensors:
        """Returns all that an engine loads, under the names that it loads."""


class Source(Protocol):
    """A model's weights, readable as a stream of named tensors."""

    device: torch.device
    repeatable: bool = True
    """Whether it can be read twice: once to be checked, and again to be sent."""
    collective: bool = False
    """Whether all ranks must read it together. Rank 0 then gets the tensors."""

    def tensors(self, served: TargetModelInfo) -> Iterator[Named]:
        """Returns one pass over the whole tensors, for engines with the target `served`."""

    def signature(self) -> str | None:
        """Returns `sharded_signature` if a pass has to gather shards, and otherwise None."""
        return None


def sharded_signature(local: Tensors) -> str | None:
    """Returns a hash of all ranks' names, shapes and dtypes, or None if some value may not fit.

    An engine that took a model with this signature will take this one, which therefore need not be
    gathered once more just to be checked. It is a collective.
    """
    try:
        fits = max(peaks(local).values(), default=0) <= torch.finfo(torch.float16).max
    except WeightMismatchError:
        fits = False
    own = combined_digest(f"{name} {t.dtype} {t.shape}" for name, t in local.items())
    per_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(per_rank, own if fits else None)
    return combined_digest(per_rank) if all(per_rank) else None


def _together(tensors: Iterable[Named], groups: Iterable[Collection[str]]) -> Iterator[list[Named]]:
    """Yields each tensor alone, or with the rest of its group once those have come."""
    group_of = {name: frozenset(group) for group in groups for name in group}
    waiting: dict[frozenset[str], list[Named]] = {}
    for name, tensor in tensors:
        group = group_of.get(name, frozenset({name}))
        waiting.setdefault(group, []).append((name, tensor))
        if len(waiting[group]) == len(group):
            yield waiting.pop(group)
    yield from waiting.values()


def buckets(
    tensors: Iterable[Named], limit: int, groups: Iterable[Collection[str]] = ()
) -> Iterator[Tensors]:
    """Groups tensors into buckets of at most `limit` bytes, or of one larger tensor or group.

    The names in each of `groups` share a bucket. Each bucket is emptied when the next is requested,
    so the caller must not keep it.
    """
    bucket: Tensors = {}
    size = 0
    for named in _together(tensors, groups):
        added = sum(tensor.nbytes for _, tensor in named)
        # A repeated name starts a new bucket, where it is noticed, not overwritten.
        if bucket and (size + added > limit or any(name in bucket for name, _ in named)):
            yield bucket
            bucket.clear()
            size = 0
        bucket.update(named)
        size += added
    if bucket:
        yield bucket
        bucket.clear()
