"""Fetches a parcel's tensors, whichever way they come."""

from sglang_bridge.plugin import ranks, staged
from sglang_bridge.protocol import BroadcastBucket, JoinGroup, StagedFiles, WeightBucket
from sglang_bridge.weights import cuda_ipc
from sglang_bridge.weights.broadcast import Group
from sglang_bridge.weights.tensors import Tensors

_group: Group | None = None


def group_name() -> str | None:
    return _group.join_request.group if _group else None


def leave_group() -> None:
    """This also fails a trainer that is still sending."""
    global _group
    if _group:
        _group.abandon()
    _group = None


def join_group(join_request: JoinGroup) -> None:
    global _group
    leave_group()
    _group = ranks.run_on_all_ranks(
        lambda: Group.join(join_request, 1 + ranks.index(), 1 + ranks.count())
    )


def fetch(bucket: WeightBucket) -> Tensors:
    if isinstance(bucket, StagedFiles):
        return staged.tensors_of(bucket)
    if not isinstance(bucket, BroadcastBucket):
        return cuda_ipc.borrow(bucket, ranks.index())
    if _group is None or _group.join_request.group != bucket.group:
        raise ValueError(f"this engine is not in the group {bucket.group}")
    return _group.receive(bucket.tensors)
