"""Reads the trainer's reports in slime's rollout manager, and tells the trainer of the target."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from rollout.metrics import Metrics
from sglang_bridge.counts import AcceptCounts
from specroll.monitor.alarms import FLEET, Alarm
from specroll.monitor.diagnose import MAX_TOLERANCE, falls_short
from specroll.monitor.policy import PolicyReading
from specroll.slime import shared_store
from specroll.slime.mtp_check import MtpCheck
from specroll.slime.shared_store import ROLLOUTS_KEPT, TargetStatus, TrainerReport
from specroll.slime.target_check import TargetCheck

_SILENT_ROLLOUTS = 4
"""An asynchronous run has its trainer's first report by its third rollout."""
_FEWEST_FIRST_DRAFTS = 50


class TrainerLink:
    """Turns reports into metrics and alarms, for one job: a resubmitted job gets a new link."""

    def __init__(self, args: Namespace, targets: TargetCheck, mtp: MtpCheck) -> None:
        self._args, self._targets, self._mtp = args, targets, mtp
        self._skipped_its_steps = False
        self.has_unsaved_steps = False
        """Whether the trainer has taken steps that slime does not save, and can save them."""
        self._metrics: Metrics = {}
        self._hook_s = 0.0
        self._first_drafts: dict[int, AcceptCounts] = {}
        self._heard_at: int = getattr(args, "num_critic_only_steps", None) or 0
        shared_store.REPORTS.take_all()  # which are on weights that a failed job has lost

    def observe_traffic(self, rollout_id: int, live: AcceptCounts) -> None:
        self._first_drafts[rollout_id] = live.network_first_drafts()
        self._first_drafts.pop(rollout_id - ROLLOUTS_KEPT, None)

    def take_metrics(self) -> Metrics:
        metrics, self._metrics = self._metrics, {}
        return metrics

    def take_hook_s(self) -> float:
        """Returns the time of the train-step hooks that have reported since the last call."""
        hook_s, self._hook_s = self._hook_s, 0.0
        return hook_s

    def take_reading(self, gap: float | None) -> PolicyReading:
        """Returns the policy's numbers. Of a gradient, a hook sees only whether it was applied."""
        skipped, self._skipped_its_steps = self._skipped_its_steps, False
        is_float32 = not any(getattr(self._args, name, False) for name in ("bf16", "fp16"))
        return PolicyReading(gap, math.nan if skipped else None, is_float32)

    @staticmethod
    def _without_replays(report: TrainerReport, first: int | None) -> TrainerReport:
        """Removes what a report says of batches that slime replayed, which an earlier job made."""
        if first is None or report.rollout_id < first:
            report = replace(report, target_digests={}, mtp_digests={})
        if first is None or report.rollout_id <= first:  # it is on the batch before its own
            nothing = AcceptCounts()
            report = replace(report, measured=nothing, expected=nothing, expected_first=nothing)
        return report

    def _read(self, report: TrainerReport) -> Iterator[Alarm]:
        yield from report.alarms
        self._hook_s += report.seconds
        self._skipped_its_steps = report.skipped_its_steps
        self.has_unsaved_steps = report.needs_saving
        measured, expected = report.measured, report.expected.accept_length
        is_short = bool(expected and falls_short(measured, expected, MAX_TOLERANCE))
        seen = "on episodes that the trainer saw"
        if not is_short and (first := report.expected_first.accept_length):
            # These are other episodes than the few predicted, so only a gross gap counts.
            live = self._first_drafts.get(report.rollout_id - 1, AcceptCounts())
            is_short = (
                min(live.verify_steps, report.expected_first.accepted) >= _FEWEST_FIRST_DRAFTS
                and 3 * live.accepted / live.verify_steps < first - 1
            )
            if is_short or not expected:
                measured, expected = live, first
                seen = "counting only the network's first token in each step"
        self._metrics |= report.metrics | {
            "spec/expected_accept_length": expected,
            "spec/compared_accept_length": measured.accept_length,
        }
        if is_short and not self._targets.is_suspect:
            evidence = (
                f"{seen}, the accept length was {measured.accept_length:.2f}, where "
                f"{expected:.2f} is expected"
            )
            yield Alarm("draft-not-running", FLEET, evidence)

    def exchange(self, rollout_id: int, first: int | None) -> list[Alarm]:
        """Takes the new reports, and returns their alarms. `first` is this job's first rollout."""
        arrived = [self._without_replays(r, first) for r in shared_store.REPORTS.take_all()]
        self._targets.observe_trainer(arrived)
        self._mtp.observe_trainer(arrived)
        status = TargetStatus(self._targets.is_trusted, first or 0, self._targets.matched_rollouts)
        shared_store.TARGET_STATUS.put(status)
        alarms = [alarm for report in arrived for alarm in self._read(report)]
        self._heard_at = max(self._heard_at, rollout_id if arrived else first or 0)
        if first is not None and rollout_id - self._heard_at >= _SILENT_ROLLOUTS:
            evidence = f"the train-step hook has sent nothing since iteration {self._heard_at}"
            alarms.append(Alarm("trainer-silent", FLEET, evidence))
        return alarms
