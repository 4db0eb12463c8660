"""Keeps a session's engines at the trainer's weights: pushes to them, restarts and checks them."""

import time
from collections.abc import Collection, Sequence

from sglang_bridge.counts import AcceptCounts
from specroll.monitor.monitor import Monitor
from specroll.monitor.traffic import Traffic
from specroll.session.engines import SessionEngines
from specroll.session.rollouts import Rollouts
from specroll.session.rpc import Ranks
from specroll.session.worker import TrainerWorker
from specroll.storage.run_dir import RunFolder
from weight_sync import EngineReport, SyncError

_PUSH_TRIES = 3


class Syncer:
    """Runs on rank 0. It also keeps the draft that engines restart from, in the run folder."""

    def __init__(
        self,
        engines: SessionEngines,
        ranks: Ranks,
        trainer: TrainerWorker,
        rollouts: Rollouts,
        monitor: Monitor,
        run: RunFolder,
    ) -> None:
        self._engines, self._ranks, self._trainer = engines, ranks, trainer
        self._rollouts, self._monitor, self._run = rollouts, monitor, run
        self._saved_draft = trainer.draft
        self._has_slept = False
        self._saving_s: float | None = None
        self._overhead_s = 0.0
        self.serving: Sequence[str] = ()
        """The engines that the last push left fit to sample. None are after a failed one."""

    def require_serving(self) -> None:
        if not self.serving:
            raise SyncError("The last sync failed, so engines may be stale. Call `sync` again.")

    def sleep(self) -> None:
        """Puts the engines to sleep. A probe shows whether their drafts survive the first time."""
        self._engines.sleep(self._trainer.weights.serving)
        if not self._has_slept:
            self._has_slept = True
            self._monitor.fleet.schedule.call_for_one()

    def wake(self) -> None:
        if self._engines.may_be_asleep:
            self._ranks.collective_rpc(self._trainer.free_cached_memory)
            self._engines.wake()

    def restart_dead(self, suspects: Collection[str] = ()) -> bool:
        """Returns whether any engine was restarted. Such an engine needs a push."""
        causes = self._engines.restart_dead(suspects)
        if causes:
            self._has_slept = False
            self._monitor.fleet.why_engines_ended |= causes
            for rollout in self._rollouts.pending:
                rollout.met_a_restart = True
        return bool(causes)

    def _push_with_restarts(self, version: int) -> list[EngineReport]:
        self.restart_dead()
        tries_left = _PUSH_TRIES
        while True:
            tries_left -= 1
            try:
                return self._ranks.collective_rpc(self._trainer.push, self._engines.urls, version)
            except SyncError as error:
                if tries_left and self.restart_dead([report.url for report in error.reports]):
                    continue
                if error.reports:
                    self.check(error.reports)  # for the run's events
                raise

    def push(self, version: int) -> list[EngineReport]:
        """Syncs the policy and the draft into the engines, and restarts engines that have died."""
        self.serving = ()
        try:
            self.wake()
            reports = self._push_with_restarts(version)
            self.serving = self._trainer.weights.serving
        finally:
            for rollout in self._rollouts.pending:
                rollout.confine_to(self.serving)
        self._overhead_s += max(report.overhead_s for report in reports)
        draft = self._trainer.draft
        if draft and draft is not self._saved_draft:
            started = time.perf_counter()
            draft.save(self._run.draft)
            self._saved_draft, self._saving_s = draft, time.perf_counter() - started
            self._overhead_s += self._saving_s
            self._monitor.fleet.schedule.call_for_one()
        return reports

    def take_overhead_s(self) -> float:
        """Returns the pushes' time since the last call that went into digests and the draft."""
        overhead_s, self._overhead_s = self._overhead_s, 0.0
        return overhead_s

    def take_delivery_s(self) -> float:
        """Returns how long it took to save and probe a draft that is new since the last call."""
        saving_s, self._saving_s = self._saving_s, None
        return 0.0 if saving_s is None else saving_s + self._monitor.fleet.schedule.cost_s

    def _predict_probe(self) -> list[AcceptCounts]:
        probes = self._monitor.fleet.unpredicted() if self._trainer.draft else []
        return [self._ranks.collective_rpc(self._trainer.expect, *probe) for probe in probes]

    def check(
        self,
        reports: Sequence[EngineReport],
        traffic: Traffic | None = None,
        *,
        may_defer: bool = False,
    ) -> None:
        """Examines the engines after a push, and judges any probe by what the trainer predicts.

        With `may_defer`, and if nothing seems wrong, the prediction is left to `finish_check`.
        """
        self._monitor.examine_engines(reports, traffic)
        is_deferred = may_defer and self._monitor.fleet.can_defer
        started = time.perf_counter()
        expected = None if is_deferred else self._predict_probe()
        if expected:
            self._monitor.fleet.schedule.cost_s += time.perf_counter() - started
        self._monitor.judge_engines(expected)

    def finish_check(self) -> None:
        """Judges a probe that was deferred. Policy and draft must not have changed since."""
        if self._monitor.fleet.unpredicted():
            self._monitor.judge_probe(self._predict_probe())
