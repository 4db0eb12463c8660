"""Fetches a parcel's tensors, whichever way they come."""

from sglang_bridge.plugin import ranks, staged
from sglang_bridge.protocol import Broadcast, Join, Parcel, Stage
from sglang_bridge.weights import cuda_ipc
from sglang_bridge.weights.broadcast import Group
from sglang_bridge.weights.tensors import Tensors

_group: Group | None = None


def group_name() -> str | None:
    return _group.terms.group if _group else None


def leave_group() -> None:
    """This also fails a trainer that is still sending."""
    global _group
    if _group:
        _group.abandon()
    _group = None


def join_group(terms: Join) -> None:
    global _group
    leave_group()
    _group = ranks.together(lambda: Group.join(terms, 1 + ranks.index(), 1 + ranks.count()))


def fetch(parcel: Parcel) -> Tensors:
    if isinstance(parcel, Stage):
        return staged.tensors_of(parcel)
    if not isinstance(parcel, Broadcast):
        return cuda_ipc.borrow(parcel, ranks.index())
    if _group is None or _group.terms.group != parcel.group:
        raise ValueError(f"this engine is not in the group {parcel.group}")
    return _group.receive(parcel.tensors)
