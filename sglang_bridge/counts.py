"""Speculation counts, and the accept length that follows from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest


@dataclass(frozen=True)
class AcceptCounts:
    histogram: tuple[int, ...] = ()
    """Entry k is the number of verify steps that accepted exactly k draft tokens."""

    @classmethod
    def total(cls, counts: Iterable["AcceptCounts"]) -> "AcceptCounts":
        return cls(tuple(map(sum, zip_longest(*(c.histogram for c in counts), fillvalue=0))))

    @property
    def verify_steps(self) -> int:
        return sum(self.histogram)

    @property
    def accept_length(self) -> float | None:
        """Unlike SGLang's figure this leaves out the prefill token, so a dead draft reads 1.0."""
        if not self.verify_steps:
            return None
        return 1 + sum(k * steps for k, steps in enumerate(self.histogram)) / self.verify_steps

    def rate_at(self, position: int) -> float | None:
        """The share of verify steps that accepted draft token `position`, counted from 1."""
        return sum(self.histogram[position:]) / self.verify_steps if self.verify_steps else None
