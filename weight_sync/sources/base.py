"""The interface of a weight source, and the grouping of its tensors into buckets."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from sglang_bridge.protocol import TargetModelInfo
from sglang_bridge.weights.tensors import Tensors

Named = tuple[str, Tensor]


class Source(Protocol):
    """A model's weights, readable as a stream of named tensors."""

    device: torch.device
    repeatable: bool
    """Whether it can be read twice: once to be checked, and again to be sent."""
    collective: bool
    """Whether all ranks must read it together. Rank 0 then gets the tensors."""

    def tensors(self, served: TargetModelInfo) -> Iterator[Named]:
        """Returns one pass over the whole tensors, for engines with the target `served`."""


def buckets(tensors: Iterable[Named], limit: int) -> Iterator[Tensors]:
    """Groups tensors into buckets of at most `limit` bytes, or of one larger tensor.

    Each bucket is emptied when the next is requested, so the caller must not keep it.
    """
    bucket: Tensors = {}
    size = 0
    for name, tensor in tensors:
        # A repeated name starts a new bucket, where it is noticed, not overwritten.
        if bucket and (size + tensor.nbytes > limit or name in bucket):
            yield bucket
            bucket.clear()
            size = 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket
        bucket.clear()
