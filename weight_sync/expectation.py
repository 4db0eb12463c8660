"""What engines should hold of one model, learnt a bucket at a time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sglang_bridge.digest import as_held, digests
from sglang_bridge.drift import MAP_TENSOR, Drift
from sglang_bridge.fit import MisfitError, peaks
from sglang_bridge.protocol import Digests, Layout, Role, Shard
from sglang_bridge.tensors import Tensors
from weight_sync.errors import SourceError, SyncError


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
        except MisfitError as error:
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
