"""What engines should hold of one model, learnt a bucket at a time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sglang_bridge.digest import as_held, digests
from sglang_bridge.fit import MisfitError, peaks
from sglang_bridge.protocol import Layout, Role, Shard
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
        return [self._digests[shard] for shard in layout.shards]


def differing(layout: Layout, ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    entries = zip(layout.shards, ours, theirs, strict=True)
    return sorted({shard.name for shard, one, other in entries if one != other})
