"""Compares engines with each other, in the tensors that cannot be compared with the trainer's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Opaque:
    kind: str
    """Engines of one kind pack a quantised weight alike."""
    digests: dict[str, str]


@dataclass(frozen=True)
class Dissent:
    tensor: str
    is_outvoted: bool
    """Otherwise there is no majority."""


def dissent(own: Opaque, fleet: Sequence[Opaque]) -> Dissent | None:
    """`fleet` includes `own`."""
    held = Counter(frozenset(other.digests.items()) for other in fleet if other.kind == own.kind)
    mine, ((usual, count),) = frozenset(own.digests.items()), held.most_common(1)
    if 2 * count > held.total():
        return None if mine == usual else Dissent(min(mine - usual)[0], is_outvoted=True)
    return Dissent(min(mine - frozenset.intersection(*held))[0], is_outvoted=False)
