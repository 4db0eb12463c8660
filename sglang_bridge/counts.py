"""Speculation counts, and the accept length that follows from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any


def _added(histograms: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(sum, zip_longest(*histograms, fillvalue=0)))


def _less(now: tuple[int, ...], then: tuple[int, ...]) -> tuple[int, ...]:
    return _added([now, tuple(-count for count in then)])


@dataclass(frozen=True)
class AcceptCounts:
    """The number of verify steps, and of the draft tokens that they accepted."""

    verify_steps: int = 0
    accepted: int = 0
    histogram: tuple[int, ...] = ()
    """Entry k counts the verify steps that accepted exactly k drafts. It may be missing."""
    idle_steps: int = 0
    """Steps in which adaptive speculation drafted nothing. They do not count as verify steps."""
    alone: tuple[int, ...] = ()
    """Under lookup, the histogram of one greedy step of the network alone. It may be missing."""

    @classmethod
    def binned(
        cls, histogram: Iterable[int], idle_steps: int = 0, alone: Iterable[int] = ()
    ) -> "AcceptCounts":
        """Builds counts from a histogram of accepted draft tokens per verify step."""
        bins = tuple(histogram)
        accepted = sum(k * steps for k, steps in enumerate(bins))
        return cls(sum(bins), accepted, bins, idle_steps, tuple(alone))

    @classmethod
    def of_reply(cls, meta: Mapping[str, Any]) -> "AcceptCounts":
        """Reads the counts from a reply's `meta_info`. They are empty if it reports none."""
        steps = meta.get("spec_verify_ct") or 0
        if histogram := meta.get("spec_correct_drafts_histogram"):
            return cls.binned(histogram, idle_steps=max(0, steps - sum(histogram)))
        accepted = meta.get("spec_num_correct_drafts")
        return cls() if accepted is None else cls(steps, accepted)

    @classmethod
    def total(cls, counts: Iterable["AcceptCounts"]) -> "AcceptCounts":
        """Adds up several counts."""
        counts = list(counts)
        return cls(
            sum(c.verify_steps for c in counts),
            sum(c.accepted for c in counts),
            _added(c.histogram for c in counts),
            sum(c.idle_steps for c in counts),
            _added(c.alone for c in counts),
        )

    def since(self, earlier: "AcceptCounts") -> "AcceptCounts":
        """Subtracts an earlier reading of the same cumulative histogram."""
        bins, alone = _less(self.histogram, earlier.histogram), _less(self.alone, earlier.alone)
        return self.binned(bins, self.idle_steps - earlier.idle_steps, alone)

    def first_drafts(self) -> "AcceptCounts":
        """Returns the counts as if each step had drafted only one token.

        These stay comparable when the number of draft steps changes.
        """
        return self.binned((sum(self.histogram[:1]), sum(self.histogram[1:])))

    def network_first_drafts(self) -> "AcceptCounts":
        """Returns `first_drafts` without lookup, which would hide a dead network."""
        return self.binned(self.alone) if any(self.alone) else self.first_drafts()

    @property
    def accept_length(self) -> float | None:
        """The mean number of tokens per verify step, or None if there was no verify step.

        Unlike SGLang's figure this leaves out the prefill token, so accepting nothing reads 1.0.
        """
        return 1 + self.accepted / self.verify_steps if self.verify_steps else None

    @property
    def off_share(self) -> float | None:
        """The share of decode steps that drafted nothing, or None if there were no steps."""
        steps = self.verify_steps + self.idle_steps
        return self.idle_steps / steps if steps else None

    def rate_at(self, position: int) -> float | None:
        """Returns the share of verify steps that accepted draft token `position` (from 1)."""
        steps = sum(self.histogram)
        return sum(self.histogram[position:]) / steps if steps else None
