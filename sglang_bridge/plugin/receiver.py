"""The engine's end of the transports: staged files, a broadcast group and CUDA IPC."""

from sglang_bridge.plugin import ranks, staged
from sglang_bridge.protocol import BroadcastBucket, JoinGroup, StagedFiles, WeightBucket
from sglang_bridge.weights import cuda_ipc
from sglang_bridge.weights.broadcast import Group
from sglang_bridge.weights.tensors import Tensors

_group: Group | None = None


def group_name() -> str | None:
    """Returns the name of the broadcast group that the engine is in, if any."""
    return _group.join_request.group if _group else None


def leave_group() -> None:
    """Leaves the broadcast group, which also fails a trainer that is still sending."""
    global _group
    if _group:
        _group.abort()
    _group = None


def join_group(join_request: JoinGroup) -> None:
    """Joins a trainer's broadcast group on every rank, in place of any earlier one."""

    def join() -> None:
        global _group
        _group = Group.join(join_request, ranks.index())

    leave_group()
    try:
        ranks.run_on_all_ranks(join)
    except ranks.Refusal:
        leave_group()  # on the ranks that did join
        raise


def release_gpu_buffer() -> None:
    """Frees the GPU memory into which a push's broadcasts were received."""
    if _group:
        _group.release_gpu_buffer()


def fetch(bucket: WeightBucket) -> Tensors:
    """Returns a bucket's tensors on this rank, from whichever transport carries them."""
    if isinstance(bucket, StagedFiles):
        return staged.tensors_of(bucket)
    if not isinstance(bucket, BroadcastBucket):
        return cuda_ipc.open_bucket(bucket, ranks.index())
    if _group is None or _group.join_request.group != bucket.group:
        raise ValueError(f"this engine is not in the group {bucket.group}")
    return _group.receive(bucket.tensors)
