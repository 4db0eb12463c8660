"""Verifies the target weights that slime pushes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import compress
from operator import eq

import torch

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Layout
from sglang_bridge.weights.digest import Drift, digests
from sglang_bridge.weights.tensors import dtype_named
from specroll.errors import HealthError
from specroll.monitor.alarms import Alarm
from specroll.monitor.trends import CollapseWatch
from specroll.slime.digest_history import Comparison, DigestHistory, EngineWeights
from specroll.slime.shared_store import ROLLOUTS_KEPT, TrainerReport
from weight_sync.verify import against_majority, has_no_majority

_LARGEST_ZERO_TEST_BYTES = 2**28


@cache
def _digest_of_zeros(size: int) -> str | None:
    is_small = 0 < size <= _LARGEST_ZERO_TEST_BYTES
    return digests([torch.zeros(size, dtype=torch.uint8)])[0] if is_small else None


_if_all_zero: dict[str, tuple[list[str | None], int]] = {}


def _zero_digests(layout: Layout) -> tuple[list[str | None], int]:
    """Returns the digest that each matrix would have if it held zeros, and their number."""
    if layout.id not in _if_all_zero:
        sizes = [
            shard.numel * dtype_named(shard.dtype).itemsize if len(shard.full_shape) > 1 else 0
            for shard in layout.shards
        ]
        _if_all_zero[layout.id] = list(map(_digest_of_zeros, sizes)), sum(map(bool, sizes))
    return _if_all_zero[layout.id]


def zero_matrices(engines: EngineWeights) -> dict[str, str]:
    """Counts, by URL, a model's matrices of zeros, where most are such, as no trainer's are."""
    counts: dict[int, int] = {}
    found = {}
    for url, (layout, actual) in engines.items():
        zeros, total = _zero_digests(layout)
        if id(actual) not in counts:  # equal engines share their digests
            counts[id(actual)] = sum(map(eq, zeros, actual.shards))
        count = counts[id(actual)]
        if 2 * count > total:
            found[url] = f"{count} of {total} weight matrices"
    return found


class TargetCheck:
    """Compares the engines' targets with each other at once, and with the trainer's later.

    The trainer's digests exist only once it trains, so its verdict on a rollout comes an iteration
    late. `has_trainer` says whether there will be such verdicts. `expects_accepts` says that a low
    accept length in the first rollout is a sign of a fault.
    """

    def __init__(self, *, has_trainer: bool, expects_accepts: bool = True) -> None:
        self._has_trainer = has_trainer
        self._history = DigestHistory("target")
        self._collapses = CollapseWatch(expects_accepts=expects_accepts)
        self._doubted_from: int | None = 0
        """The first rollout whose target must be found right, for the target to be trusted."""
        self._has_collapsed = False
        self._matched: set[str] | None = None
        self.alarms: list[Alarm] = []
        """A `target-differs` alarm for each engine, for as long as its target differs."""
        self.verified_at: int | None = None
        """The latest iteration at which the engines' target matched the trainer's."""
        self.matched_rollouts: tuple[int, ...] = ()
        """The latest rollouts whose target was found to be right, whatever it had seemed."""

    @property
    def is_trusted(self) -> bool:
        """Whether the target has matched the trainer's since the start and any sign of a fault."""
        return not self.alarms and (self._doubted_from is None or not self._has_trainer)

    @property
    def is_suspect(self) -> bool:
        """Whether the target differs, or is yet to be compared after accept length collapsed."""
        return bool(self.alarms) or (self._has_collapsed and not self.is_trusted)

    def take_matched(self) -> set[str] | None:
        """Returns the engines that a comparison since the last call found right, if one ended."""
        matched, self._matched = self._matched, None
        return matched

    def mismatches(self, targets: EngineWeights) -> dict[str, Drift]:
        """Returns, by URL, how engines differ from the majority of those with the same layout.

        It raises `HealthError` if engines differ and there is no majority.
        """
        engines = list(targets.values())
        drifts = against_majority("target", engines)
        if split := list(compress(targets, has_no_majority(engines, drifts))):
            raise HealthError(
                f"{' and '.join(split)} hold different targets after slime's push, and no majority "
                "says which is right. See their logs, and start the run again."
            )
        found = {url: drift for url, drift in zip(targets, drifts, strict=True) if drift}
        for url in found:
            same = [
                k for k, held in self._history.rollouts.items() if held.get(url) == targets[url]
            ]
            if same:
                found[url] = replace(found[url], equals=f"still that of iteration {max(same)}")
        return found

    def observe_engines(self, rollout_id: int | None, targets: EngineWeights) -> None:
        """Looks for zeroed targets, and records the digests to compare with the trainer's later.

        `rollout_id` is None for an evaluation, which slime runs on the next iteration's weights.
        """
        zeroed = [
            Alarm("target-differs", url, f"in its target, {count} hold only zeros")
            for url, count in zero_matrices(targets).items()
        ]
        if zeroed or not self._has_trainer:
            self.alarms = zeroed
        if rollout_id is not None:
            self._history.record(rollout_id, targets)
        if zeroed:
            self._doubted_from = max(self._history.rollouts, default=-1) + 1

    def observe_traffic(self, rollout_id: int, live: AcceptCounts) -> None:
        """Doubts the target if a rollout's accept length has collapsed."""
        if self._collapses.observe(live):
            self._has_collapsed = True
            self._doubted_from = max(rollout_id, self._doubted_from or 0)

    def _record_match(self, comparison: Comparison) -> None:
        matching = comparison.matching_rollouts
        self.matched_rollouts = (*self.matched_rollouts, *matching)[-ROLLOUTS_KEPT:]
        rollout_id = max(matching)
        engines = self._history.rollouts[rollout_id]
        opaque = {url for url, (layout, _) in engines.items() if layout.opaque}
        self._matched = comparison.drifts[rollout_id].keys() - opaque
        if not opaque:
            self.verified_at = comparison.step
        if rollout_id >= (self._doubted_from or 0):
            self._doubted_from, self._has_collapsed, self.alarms = None, False, []

    def _record_difference(self, comparison: Comparison) -> None:
        step, rollouts = comparison.step, comparison.drifts.values()
        self._doubted_from = max(step + 1, self._doubted_from or 0)
        self._matched, self.alarms = set(), []
        for url in sorted({url for drifts in rollouts for url in drifts if drifts[url]}):
            found = filter(None, (drifts.get(url) for drifts in rollouts))
            tensors = min((drift.tensors for drift in found), key=len)
            evidence = (
                f"its target differed from the trainer's of iteration {step} in {len(tensors)} "
                f"tensors, such as {tensors[0]}"
            )
            self.alarms.append(Alarm("target-differs", url, evidence))

    def observe_trainer(self, arrived: Sequence[TrainerReport]) -> None:
        """Compares the trainer's digests with the engines' of the same weights."""
        if any(report.cannot_compare for report in arrived):
            self._has_trainer = False
        for comparison in self._history.compare((r.rollout_id, r.target_digests) for r in arrived):
            if comparison.matching_rollouts:
                self._record_match(comparison)
            elif any(comparison.drifts.values()):
                self._record_difference(comparison)
