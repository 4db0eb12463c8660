from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from sglang_bridge.protocol import TargetModelInfo
from sglang_bridge.weights.tensors import Tensors

Named = tuple[str, Tensor]


class Source(Protocol):
    device: torch.device
    repeatable: bool
    """It can be read once to be checked, and again to be sent."""
    collective: bool
    """All ranks read it together, and rank 0 gets the tensors."""

    def tensors(self, served: TargetModelInfo) -> Iterator[Named]: ...


def buckets(tensors: Iterable[Named], limit: int) -> Iterator[Tensors]:
    """At most `limit` bytes each, or one tensor. Each is emptied when the next is asked for."""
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
