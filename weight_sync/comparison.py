"""How engines differ from a model or each other, with nothing pushed and nothing paused."""

from collections import deque
from collections.abc import Sequence

from draft import Draft
from sglang_bridge.drift import Drift
from sglang_bridge.protocol import Digests, Layout, Role, Served
from weight_sync.expectation import Expectation, drift_between, drift_from
from weight_sync.sources import Target, open_source
from weight_sync.sources.base import Source, buckets
from weight_sync.sources.conform import conform
from weight_sync.sources.named import HeldSource
from weight_sync.trainer_ranks import is_follower

_BUCKET_BYTES = 256 * 2**20


def expectation_of(
    role: Role, source: Source, served: Served, layouts: Sequence[Layout]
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
    role: Role, model: Target | Draft, served: Served, engines: Sequence[tuple[Layout, Digests]]
) -> list[Drift | None]:
    """For each engine."""
    source = HeldSource(model.tensors().items()) if isinstance(model, Draft) else open_source(model)
    expected = expectation_of(role, source, served, [layout for layout, _ in engines])
    return [drift_from(role, layout, expected.digests(layout), held) for layout, held in engines]


def against_majority(role: Role, engines: Sequence[tuple[Layout, Digests]]) -> list[Drift | None]:
    """For each engine, how it differs from most of those with its layout, if most agree."""
    drifts = []
    for layout, digests in engines:
        kind = [other for theirs, other in engines if theirs is layout or theirs == layout]
        usual = next((one for one in kind if 2 * kind.count(one) > len(kind)), digests)
        drifts.append(drift_between(role, layout, usual, digests))
    return drifts


def deadlocked(
    engines: Sequence[tuple[Layout, Digests]], drifts: Sequence[Drift | None]
) -> list[bool]:
    """Whether each engine differs from another, and `against_majority` blames neither."""
    unblamed = [own for own, drift in zip(engines, drifts, strict=True) if not drift]
    return [
        not drift
        and any(other[0] == layout and other[1].shards != held.shards for other in unblamed)
        for (layout, held), drift in zip(engines, drifts, strict=True)
    ]
