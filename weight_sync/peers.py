"""Compares engines with each other, in the tensors that cannot be compared with the trainer's."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from weight_sync.push import Engine


def outvoted(engines: Sequence[Engine]) -> Iterator[tuple[Engine, str]]:
    """Each engine whose target differs from that of most of its kind, and where it does."""
    alike: dict[tuple[str, str], list[Engine]] = defaultdict(list)
    for engine in engines:
        if "target" in engine.proved and engine.layouts["target"].opaque:
            alike[engine.kind, engine.layouts["target"].model_dump_json()].append(engine)
    for group in alike.values():
        held = [tuple(engine.proved["target"].opaque.items()) for engine in group]
        ((usual, count),) = Counter(held).most_common(1)
        for engine, digests in zip(group, held, strict=True):
            if digests != usual and 2 * count > len(group):
                yield engine, min(set(digests) - set(usual))[0]
