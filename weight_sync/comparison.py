"""How engines differ from a checkpoint, with nothing pushed and nothing paused."""

from collections.abc import Sequence

from draft import Draft
from sglang_bridge.drift import Drift
from sglang_bridge.protocol import Digests, Layout, Role, Served
from weight_sync.expectation import Expectation, drift_from
from weight_sync.sources import Target, open_source
from weight_sync.sources.base import buckets
from weight_sync.sources.conform import conform
from weight_sync.trainer_ranks import reading

_BUCKET_BYTES = 256 * 2**20


def compare(
    role: Role, model: Target | Draft, served: Served, engines: Sequence[tuple[Layout, Digests]]
) -> list[Drift | None]:
    """For each engine."""
    expected = Expectation(role, (layout for layout, _ in engines))
    if isinstance(model, Draft):
        expected.add(dict(model.tensors()))
    else:
        with reading(open_source(model), served) as tensors:
            for bucket in buckets(conform(tensors, served), _BUCKET_BYTES):
                expected.add(bucket)
    return [drift_from(role, layout, expected.digests(layout), held) for layout, held in engines]
