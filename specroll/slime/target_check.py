"""Verifies the target weights that slime pushes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress
from operator import eq

import torch

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Digests, Layout
from sglang_bridge.weights.digest import Drift, digests
from sglang_bridge.weights.tensors import dtype_named
from specroll.errors import HealthError
from specroll.monitor.alarms import Alarm
from specroll.monitor.trends import CollapseWatch
from specroll.slime.shared_store import ROLLOUTS_KEPT, TrainerReport
from weight_sync.verify import against_majority, drift_from, has_no_majority

EngineWeights = Mapping[str, tuple[Layout, Digests]]
"""A model's layout and digests on each engine, by URL."""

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
            s.numel * dtype_named(s.dtype).itemsize * (len(s.full_shape) > 1) for s in layout.shards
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
        if 2 * (count := counts[id(actual)]) > total:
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
        self._history: dict[int, EngineWeights] = {}
        self._waiting: list[TrainerReport] = []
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
            if same := [
                step for step, earlier in self._history.items() if earlier.get(url) == targets[url]
            ]:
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
            first_kept = rollout_id - ROLLOUTS_KEPT + 1
            self._history = {k: v for k, v in self._history.items() if k >= first_kept}
            self._history[rollout_id] = targets
        if zeroed:
            self._doubted_from = max(self._history, default=-1) + 1

    def observe_traffic(self, rollout_id: int, live: AcceptCounts) -> None:
        """Doubts the target if a rollout's accept length has collapsed."""
        if self._collapses.observe(live):
            self._has_collapsed = True
            self._doubted_from = max(rollout_id, self._doubted_from or 0)

    def _drifts(
        self, trainer_report: TrainerReport, rollout_id: int
    ) -> Iterator[tuple[str, Drift | None]]:
        for url, (layout, actual) in self._history.get(rollout_id, {}).items():
            if (expected := trainer_report.target_digests.get(layout.id)) is not None:
                yield url, drift_from("target", layout, expected, actual)

    def _record_match(self, trainer_report: TrainerReport, rollout_id: int) -> None:
        layouts = {url: layout for url, (layout, _) in self._history[rollout_id].items()}
        compared = (url for url, _ in self._drifts(trainer_report, rollout_id))
        self._matched = {url for url in compared if not layouts[url].opaque}
        if not any(layout.opaque for layout in layouts.values()):
            self.verified_at = trainer_report.rollout_id
        if rollout_id >= (self._doubted_from or 0):
            self._doubted_from, self._has_collapsed, self.alarms = None, False, []

    def _record_difference(self, step: int, *rollouts: Mapping[str, Drift | None]) -> None:
        self._doubted_from, self.alarms = max(step + 1, self._doubted_from or 0), []
        self._matched = set()
        for url in sorted({url for drifts in rollouts for url in drifts if drifts[url]}):
            found = filter(None, (drifts.get(url) for drifts in rollouts))
            tensors = min((drift.tensors for drift in found), key=len)
            evidence = (
                f"its target differed from the trainer's of iteration {step} in {len(tensors)} "
                f"tensors, such as {tensors[0]}"
            )
            self.alarms.append(Alarm("target-differs", url, evidence))

    def observe_trainer(self, arrived: Sequence[TrainerReport]) -> None:
        """Compares the trainer's digests with the engines' of the same weights.

        Iteration k trains from the weights of rollout k, or of rollout k + 1 in an asynchronous
        run, so either may match. A report that does not match rollout k waits for the next one.
        """
        self._has_trainer &= not any(report.cannot_compare for report in arrived)
        reports, self._waiting = [*self._waiting, *(r for r in arrived if r.target_digests)], []
        for trainer_report in reports:
            step = trainer_report.rollout_id
            drifts = {k: dict(self._drifts(trainer_report, k)) for k in (step, step + 1)}
            if matching := [k for k, found in drifts.items() if found and not any(found.values())]:
                self.matched_rollouts = (*self.matched_rollouts, *matching)[-ROLLOUTS_KEPT:]
                self._record_match(trainer_report, max(matching))
            elif max(self._history, default=step) <= step:
                self._waiting.append(trainer_report)
            elif any(drifts.values()):
                self._record_difference(step, *drifts.values())
