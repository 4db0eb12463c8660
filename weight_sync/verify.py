"""What engines should hold of one model, learnt a bucket at a time."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from draft import Draft
from sglang_bridge.protocol import Digests, Layout, Role, Shard, TargetModelInfo
from sglang_bridge.weights.digest import MAP_TENSOR, Drift, as_held, digests
from sglang_bridge.weights.tensors import Tensors
from sglang_bridge.weights.validate import WeightMismatchError, peaks
from weight_sync.distributed import is_follower
from weight_sync.errors import SourceError, SyncError
from weight_sync.sources import Target, open_source
from weight_sync.sources.base import Source, buckets
from weight_sync.sources.hf_names import conform
from weight_sync.sources.tensors import TensorSource

T = TypeVar("T")

_BUCKET_BYTES = 256 * 2**20


class Expectation:
    """Engines that hold the same slice share its digest."""

    def __init__(self, role: Role, layouts: Iterable[Layout]) -> None:
        self.role = role
        self.names: set[str] = set()
        self._wanted: dict[str, set[Shard]] = defaultdict(set)
        for layout in layouts:
            for shard in layout.shards:
                self._wanted[shard.name].add(shard)
        self._digests: dict[Shard, str] = {}

    def add(self, bucket: Tensors) -> dict[str, float]:
        """Returns each tensor's largest magnitude."""
        if twice := self.names & bucket.keys():
            raise SourceError(f"The {self.role} has two tensors named {min(twice)}.")
        self.names.update(bucket)
        try:
            peak_of = peaks(bucket)
        except WeightMismatchError as error:
            raise SyncError(
                f"The {self.role}'s {error}, so the sync stopped. Look at the loss and the "
                "learning rate."
            ) from None
        shards = [s for n, t in bucket.items() for s in self._wanted[n] if s.full_shape == t.shape]
        found = digests(as_held(shard, bucket[shard.name]) for shard in shards)
        self._digests.update(zip(shards, found, strict=True))
        return peak_of

    def digests(self, layout: Layout) -> list[str]:
        """Empty for a slice that the model has no tensor for."""
        return [self._digests.get(shard, "") for shard in layout.shards]


def _differing(layout: Layout, ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    entries = zip(layout.shards, ours, theirs, strict=True)
    return sorted({shard.name for shard, one, other in entries if one != other})


def drift_between(role: Role, layout: Layout, right: Digests, held: Digests) -> Drift | None:
    names = _differing(layout, right.shards, held.shards)
    names += [name for name, digest in held.opaque.items() if digest != right.opaque.get(name)]
    weights = {*(shard.name for shard in layout.shards), *held.opaque} - {MAP_TENSOR}
    return Drift(role, tuple(names), weights <= set(names)) if names else None


def drift_from(role: Role, layout: Layout, expected: list[str], held: Digests) -> Drift | None:
    """Opaque tensors are left out, as nothing can be expected of them."""
    return drift_between(role, layout, Digests(shards=expected, opaque=held.opaque), held)


def expectation_of(
    role: Role, source: Source, served: TargetModelInfo, layouts: Sequence[Layout]
) -> Expectation:
    """Every rank calls it for a collective source. Only the first gets tensors, and so digests."""
    expected, tensors = Expectation(role, layouts), source.tensors(served)
    try:
        if not is_follower(source):
            named = conform(tensors, served) if role == "target" else tensors
            for bucket in buckets(named, _BUCKET_BYTES):
                expected.add(bucket)
    finally:
        deque(tensors, maxlen=0)  # the other ranks are in the middle of it
    return expected


def compare(
    role: Role,
    model: Target | Draft,
    served: TargetModelInfo,
    engines: Sequence[tuple[Layout, Digests]],
) -> list[Drift | None]:
    """For each engine."""
    source = (
        TensorSource(model.tensors().items()) if isinstance(model, Draft) else open_source(model)
    )
    expected = expectation_of(role, source, served, [layout for layout, _ in engines])
    return [drift_from(role, layout, expected.digests(layout), held) for layout, held in engines]


def _majority(values: Sequence[T]) -> T | None:
    """Returns the value that more than half of `values` have, if there is one."""
    return next((value for value in values if 2 * values.count(value) > len(values)), None)


def against_majority(role: Role, engines: Sequence[tuple[Layout, Digests]]) -> list[Drift | None]:
    """For each engine, how it differs from most of those with its layout, if most agree."""
    drifts = []
    for layout, own in engines:
        kind = [other for theirs, other in engines if theirs is layout or theirs == layout]
        drifts.append(drift_between(role, layout, _majority(kind) or own, own))
    return drifts


def has_no_majority(
    engines: Sequence[tuple[Layout, Digests]], drifts: Sequence[Drift | None]
) -> list[bool]:
    """Whether each engine differs from another, and `against_majority` blames neither."""
    unblamed = [own for own, drift in zip(engines, drifts, strict=True) if not drift]
    return [
        not drift
        and any(other[0] == layout and other[1].shards != held.shards for other in unblamed)
        for (layout, held), drift in zip(engines, drifts, strict=True)
    ]


@dataclass(frozen=True)
class OpaqueDigests:
    kind: str
    """Engines of one kind pack a quantised weight alike."""
    digests: dict[str, str]


@dataclass(frozen=True)
class ReplicaMismatch:
    tensor: str
    in_minority: bool
    """Otherwise there is no majority."""


def find_mismatch(own: OpaqueDigests, fleet: Sequence[OpaqueDigests]) -> ReplicaMismatch | None:
    """`fleet` includes `own`."""
    held = [frozenset(other.digests.items()) for other in fleet if other.kind == own.kind]
    mine, usual = frozenset(own.digests.items()), _majority(held)
    if usual is not None:
        return None if mine == usual else ReplicaMismatch(min(mine - usual)[0], in_minority=True)
    return ReplicaMismatch(min(mine - frozenset.intersection(*held))[0], in_minority=False)
