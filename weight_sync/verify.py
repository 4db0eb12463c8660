"""Compares an engine's digests with those of the trainer's weights, and of other engines."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from sglang_bridge.protocol import Digests, Layout, Role, Shard, TargetModelInfo, WeightDigests
from sglang_bridge.weights.digest import BESIDE_WEIGHTS, Drift, digests, loaded_slices
from sglang_bridge.weights.tensors import Tensors
from sglang_bridge.weights.validate import WeightMismatchError, left_out, peaks
from weight_sync.distributed import is_follower
from weight_sync.errors import SourceError, SyncError
from weight_sync.sources import Target, open_source
from weight_sync.sources.base import PushedDraft, Source, buckets
from weight_sync.sources.hf_names import adapt_to_sglang

T = TypeVar("T")

_BUCKET_BYTES = 256 * 2**20
ANY = "*"
"""The expected digest of a tensor that the trainer need not have, such as a vision encoder's."""


class Expectation:
    """The digests that engines should report for one model, computed a bucket at a time.

    A slice that several engines hold is digested only once.
    """

    def __init__(self, role: Role, layouts: Iterable[Layout]) -> None:
        self.role = role
        self.names: set[str] = set()
        self._layouts = list(layouts)
        self._digests: dict[Shard, str] = {}

    def _shards_of(self, bucket: Tensors) -> list[Shard]:
        shards = (
            layout.shards[at]
            for name in bucket
            for layout in self._layouts
            for at in layout.positions.get(name, ())
        )
        return list(dict.fromkeys(s for s in shards if s.full_shape == bucket[s.name].shape))

    def screen(self, bucket: Tensors) -> dict[str, float]:
        """Returns the largest magnitude in each tensor, or raises `SyncError` if not finite."""
        try:
            return peaks(bucket)
        except WeightMismatchError as error:
            raise SyncError(
                f"The {self.role}'s {error}, so the sync stopped. Look at the loss and the "
                "learning rate."
            ) from None

    def digest(self, bucket: Tensors) -> None:
        """Digests the engines' slices of a bucket. It raises `SourceError` for a repeated name."""
        if twice := self.names & bucket.keys():
            raise SourceError(f"The {self.role} has two tensors named {min(twice)}.")
        self.names.update(bucket)
        shards = self._shards_of(bucket)
        self._digests.update(zip(shards, digests(loaded_slices(shards, bucket)), strict=True))

    def add(self, bucket: Tensors) -> None:
        """Screens a bucket, and digests it."""
        self.screen(bucket)
        self.digest(bucket)

    def of(self, bucket: Tensors) -> dict[Shard, str]:
        """Returns the digests of the engines' slices of a bucket that has been digested."""
        return {shard: self._digests[shard] for shard in self._shards_of(bucket)}

    def digests(self, layout: Layout) -> list[str]:
        """Returns the expected digest of each shard in `layout`, or "" if no tensor matched it."""
        optional = left_out(layout.positions, self.names)
        return [self._digests.get(s, ANY if s.name in optional else "") for s in layout.shards]


def settled(expected: Sequence[str], actual: Digests) -> list[str]:
    """Returns the trainer's digests, with the engine's own for tensors that a trainer may lack."""
    return [own if one == ANY else one for one, own in zip(expected, actual.shards, strict=True)]


def _differing(layout: Layout, expected: Sequence[str], actual: Sequence[str]) -> list[str]:
    entries = zip(layout.shards, expected, actual, strict=True)
    return sorted({shard.name for shard, one, other in entries if one != other})


def drift_between(role: Role, layout: Layout, expected: Digests, actual: Digests) -> Drift | None:
    """Returns how `actual` differs from `expected`, or None if they are equal."""
    if expected == actual:  # the usual case, which need not visit each shard
        return None
    names = _differing(layout, expected.shards, actual.shards)
    names += [name for name, digest in actual.opaque.items() if digest != expected.opaque.get(name)]
    names += [name for name in actual.stale if name not in expected.stale]
    weights = {*(shard.name for shard in layout.shards), *actual.opaque} - BESIDE_WEIGHTS
    return Drift(role, tuple(names), weights <= set(names)) if names else None


def drift_from(role: Role, layout: Layout, expected: list[str], actual: Digests) -> Drift | None:
    """Returns how `actual` differs from the trainer's shard digests, or None if it does not.

    Opaque tensors are left out, because the trainer cannot compute their digests.
    """
    wanted = Digests(shards=settled(expected, actual), opaque=actual.opaque)
    return drift_between(role, layout, wanted, actual)


def unpushed_drift(layout: Layout, known: Digests, actual: WeightDigests) -> Drift | None:
    """Returns how an engine's draft, which specroll does not push, differs from the `known` one."""
    drift = drift_between("draft", layout, known, actual.roles["draft"])
    return drift and replace(drift, is_left_alone=True)


def expectation_of(
    role: Role, source: Source, served: TargetModelInfo, layouts: Sequence[Layout]
) -> Expectation:
    """Reads a whole source, and returns the digests that engines with `layouts` should report.

    Every rank must call this for a collective source. Only rank 0 gets tensors, and so digests.
    """
    expected, tensors = Expectation(role, layouts), source.tensors(served)
    try:
        if not is_follower(source):
            for bucket in buckets(adapt_to_sglang(tensors, served, layouts), _BUCKET_BYTES):
                expected.add(bucket)
    finally:
        deque(tensors, maxlen=0)  # finish the pass, which the other ranks are in
    return expected


def compare(
    role: Role,
    model: Target | PushedDraft,
    served: TargetModelInfo,
    engines: Sequence[tuple[Layout, Digests]],
) -> list[Drift | None]:
    """Returns how each engine differs from `model`, with None for one that matches.

    For MTP layers, `model` is a target that has them.
    """
    layouts = [layout for layout, _ in engines]
    if isinstance(model, PushedDraft):
        expected = Expectation(role, layouts)
        expected.add(model.tensors())
    else:
        expected = expectation_of(role, open_source(model), served, layouts)
    return [
        drift_from(role, layout, expected.digests(layout), actual) for layout, actual in engines
    ]


def _majority(values: Sequence[T]) -> T | None:
    """Returns the value that more than half of `values` have, if there is one."""
    return next((value for value in values if 2 * values.count(value) > len(values)), None)


def against_majority(role: Role, engines: Sequence[tuple[Layout, Digests]]) -> list[Drift | None]:
    """Returns how each engine differs from the majority of those with its layout.

    An entry is None if the engine agrees with the majority, or if there is no majority.
    """
    drifts = []
    for layout, actual in engines:
        replicas = [other for other_layout, other in engines if other_layout == layout]
        drifts.append(drift_between(role, layout, _majority(replicas) or actual, actual))
    return drifts


def has_no_majority(
    engines: Sequence[tuple[Layout, Digests]], drifts: Sequence[Drift | None]
) -> list[bool]:
    """Returns whether each engine differs from another, with neither in a minority.

    `drifts` is the result of `against_majority`.
    """
    unblamed = [engine for engine, drift in zip(engines, drifts, strict=True) if not drift]
    return [
        not drift
        and any(kind == layout and other.shards != actual.shards for kind, other in unblamed)
        for (layout, actual), drift in zip(engines, drifts, strict=True)
    ]


@dataclass(frozen=True)
class OpaqueDigests:
    """One engine's digests of its target's opaque parameters, such as quantised ones."""

    kind: str
    """The SGLang version, hardware and layout. Engines of one kind pack quantised weights alike."""
    digests: dict[str, str]


@dataclass(frozen=True)
class ReplicaMismatch:
    """An opaque tensor in which an engine differs from others of its kind."""

    tensor: str
    in_minority: bool
    """Whether most engines agree on other weights. If not, there is no majority."""


def find_mismatch(
    engine: OpaqueDigests, replicas: Sequence[OpaqueDigests]
) -> ReplicaMismatch | None:
    """Compares an engine with the `replicas` of its kind, which include the engine itself.

    It returns None if the engine is in the majority.
    """
    comparable = [
        frozenset(other.digests.items()) for other in replicas if other.kind == engine.kind
    ]
    actual, majority = frozenset(engine.digests.items()), _majority(comparable)
    if actual == majority:
        return None
    agreed = majority or frozenset.intersection(*comparable)
    return ReplicaMismatch(min(actual - agreed)[0], in_minority=majority is not None)
