"""Coordinates the trainer's ranks during a sync.

Rank 0 talks to the engines. The other ranks, its followers, join the collectives that read the
source, and then receive its result.
"""

from asyncio import CancelledError
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from sglang_bridge.protocol import TargetModelInfo
from weight_sync.errors import SourceError, SyncError
from weight_sync.report import EngineReport
from weight_sync.sources.base import Named, Source


def broadcast_from_rank0(message: Any = None, group: Any = None) -> Any:
    """Returns rank 0's `message` on every rank of `group`, by default the world."""
    box = [message]
    dist.broadcast_object_list(box, src=0, group=group)
    return box[0]


def _drain(tensors: Iterator[Named]) -> None:
    deque(tensors, maxlen=0)


def is_follower(source: Source) -> bool:
    """Returns whether this rank only helps rank 0 to read a collective source."""
    return source.collective and dist.get_rank() != 0


@contextmanager
def read_source(source: Source, served: TargetModelInfo) -> Iterator[Iterator[Named]]:
    """Yields one pass over the source's tensors on rank 0, and has the followers join it.

    A collective pass is read to its end even if rank 0 stops early, so that no rank is left
    waiting.
    """
    tensors = source.tensors(served)
    if not source.collective:
        yield tensors
        return
    broadcast_from_rank0(served)
    try:
        yield tensors
    except (Exception, CancelledError):
        _drain(tensors)
        raise
    _drain(tensors)


def broadcast_result(latest: dict[str, EngineReport], error: BaseException | None) -> None:
    """Sends rank 0's reports and error to the followers, which ends their `follow`."""
    if error and not isinstance(error, SourceError | SyncError):  # which might not pickle
        error = SyncError(f"The sync failed on rank 0: {error!r}")
    broadcast_from_rank0((latest, error))


def follow(source: Source) -> tuple[dict[str, EngineReport], Exception | None]:
    """Joins each of rank 0's passes over the source, and returns its reports and error."""
    while isinstance(message := broadcast_from_rank0(), TargetModelInfo):
        _drain(source.tensors(message))
    latest, error = message
    return latest, error
