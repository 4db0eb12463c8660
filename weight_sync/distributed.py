"""Rank 0 talks to the engines. The others read the source in step, and share its outcome."""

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
    return source.collective and dist.get_rank() != 0


@contextmanager
def reading(source: Source, served: TargetModelInfo) -> Iterator[Iterator[Named]]:
    """One pass. Its collectives are seen through even if the leader gives up midway."""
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


def announce(latest: dict[str, EngineReport], error: BaseException | None) -> None:
    if error and not isinstance(error, SourceError | SyncError):  # which might not pickle
        error = SyncError(f"The sync failed on rank 0: {error!r}")
    broadcast_from_rank0((latest, error))


def follow(source: Source) -> tuple[dict[str, EngineReport], Exception | None]:
    """Returns what the leader announces."""
    while isinstance(message := broadcast_from_rank0(), TargetModelInfo):
        _drain(source.tensors(message))
    latest, error = message
    return latest, error
