"""The part of a session that runs only on rank 0."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import cycle, islice
from pathlib import Path
from random import Random
from threading import RLock
from typing import Any

import torch

from rollout import Prompt, RolloutError, TaskError, Trajectory
from rollout.metrics import STEP_KEY, Metrics, measured_only
from specroll.asyncio_utils import run_sync
from specroll.config.settings import Config
from specroll.console import logging_to, note, progress, stage
from specroll.errors import HealthError
from specroll.hub import local_folder
from specroll.monitor.alarms import tolerating
from specroll.monitor.episodes import EpisodeRow
from specroll.monitor.logger import RunLogger
from specroll.monitor.monitor import Monitor
from specroll.monitor.policy import GRAD_NORM_KEY, DivergedError, PolicyReading
from specroll.monitor.report.page import write_report
from specroll.monitor.wandb import WandbLogger
from specroll.session.engines import admin_key, open_engines
from specroll.session.iteration import Groups, Iteration
from specroll.session.overlap import meanwhile
from specroll.session.placement import TrainerGpu
from specroll.session.rollouts import Rollout
from specroll.session.rpc import Ranks
from specroll.session.sampling import SessionRollouts
from specroll.session.saving import Saver
from specroll.session.worker import TrainerWorker
from specroll.storage.checkpoints import Checkpoint
from specroll.storage.run_dir import RunFolder
from specroll.storage.untied import engine_model
from specroll.trainer.distill import DistillSample
from specroll.trainer.gaps import rescored_gap
from weight_sync import EngineReport, SyncError

_PUSH_TRIES = 3


class Orchestrator:
    """Owns the engines, the run folder and the monitor, and runs the phases of each iteration.

    It reaches the policy and the draft on all ranks through `TrainerWorker`.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks[TrainerWorker],
        trainer: TrainerWorker,
        task: Mapping[str, Any],
        engines: Sequence[str] | None,
        out: str | Path | None,
        *,
        resume: bool,
        checkpoint: Checkpoint | None,
        gpus: Sequence[TrainerGpu],
    ) -> None:
        self._config, self._ranks, self._trainer = config, ranks, trainer
        model = local_folder(config.model_name)
        key = admin_key(config, launching=engines is None)
        # The monitor checks the engines, as `monitor.on_alarm` says.
        self._sampling = SessionRollouts(config, model, {**task, "check_engines": False}, key)
        self._labels_are_optional = task["reward"] is None
        self._lock = RLock()  # a script may wait for a rollout in one thread, and sync in another
        self._iteration = Iteration(checkpoint.manifest.step if checkpoint else 0)
        self._failed = True  # until start-up has finished
        self._engines_are_current = self._has_begun = False
        self._works_during_rollout = (
            config.draft.train_during_rollout and not config.rollout.max_staleness
        )

        with ExitStack() as resources:
            self.run = run = RunFolder(out, config, resume=resume)
            resources.callback(run.close)
            if resume:
                run.rewind(self.step)
            resources.enter_context(logging_to(run.logs / "progress.log"))
            if trainer.draft:
                trainer.draft.save(run.draft)  # engines start from it
            self._saved_draft = trainer.draft
            tracker = WandbLogger(config.wandb, run.path, config.model_dump(mode="json"), run.id)
            resources.callback(lambda: tracker.close(self._failed))
            resources.callback(self._write_report)
            if resume:
                tracker.catch_up(run.logged_rows())
            served = model if engines else engine_model(model, trainer.policy.source, run.path)
            self.engines = resources.enter_context(
                open_engines(config, served, run, key, engines, gpus)
            )
            resources.callback(self.engines.wake)  # engines that were joined outlive the session
            resources.callback(self._sampling.close)
            ranks.collective_rpc(
                TrainerWorker.start,
                self.engines.urls,
                key,
                self.engines.drafting(config.draft.kind),
            )
            resources.callback(trainer.weights.close)
            self._logger = RunLogger(run, tracker)
            self._monitor = Monitor(
                config.monitor,
                self.engines.client,
                self._logger,
                lambda: self.step,
                expect=lambda *probe: ranks.collective_rpc(TrainerWorker.expect, *probe),
                check_grammars=bool(
                    task["tools"] or task["environment"] or config.rollout.answer_schema
                ),
                algorithm=trainer.draft.algorithm if trainer.draft else None,
            )
            self._saver = Saver(config, run, ranks, self._monitor, self.step)
            if checkpoint:  # its policy is not loaded yet, so `Session.load` calls `begin`
                self._monitor.fleet.restore_probe(checkpoint.manifest.probe)
            else:
                self.begin()
            self._resources = resources.pop_all()
        self._failed = False

    @property
    def step(self) -> int:
        return self._iteration.step

    def begin(self) -> None:
        """Makes the first sync and health check, and starts the clock of the first iteration."""
        with stage("Syncing"):
            self._monitor.after_sync(self._push(self.step))
        self._monitor.enforce()
        self._monitor.restart_speedup()
        self._iteration = Iteration(self.step)  # its timings exclude start-up
        self._has_begun = True

    @contextmanager
    def _keeping_the_first_error(self, *, always: bool = False) -> Iterator[None]:
        """Suppresses an `OSError` if the run has already failed.

        Once the disk is full, every later write fails too, and would hide the first error.
        """
        try:
            yield
        except OSError:
            if not (always or self._failed):
                raise

    def _write_report(self) -> None:
        with tolerating("report.html", lambda alarm: note(f"Alarm: {alarm}")):
            if (self.run.path / "metrics.jsonl").exists():
                write_report(self.run.path)

    def close(self, *, failed: bool) -> None:
        """Saves the draft, writes the report, and ends everything that the session started."""
        self._failed = failed
        with self._resources, self._keeping_the_first_error():
            if last := measured_only(self._iteration.evaluation_metrics()):  # no sync will log it
                self._logger.iteration({STEP_KEY: self.step, **last}, {}, [])
            if self._has_begun:  # a resume that could not load must leave the checkpoints alone
                self._saver.close(self.step, {STEP_KEY: self.step, **last}, failed=failed)
            if self._ranks.size == 1 or not failed:  # after a failure, other ranks may not answer
                self._ranks.collective_rpc(TrainerWorker.save, self.run.draft)

    def checkpointing(self) -> AbstractContextManager[Path]:
        return self._saver.checkpointing(self.step)

    def _enforce(self) -> None:
        """Raises `HealthError` for an alarm that stops the run, and first saves a sound policy."""
        try:
            self._monitor.enforce()
        except HealthError as error:
            if not isinstance(error, DivergedError):
                self._saver.save_at_stop(self.step)
            raise

    def sleep(self) -> None:
        if self._sampling.pending:  # SGLang would die of it
            raise RolloutError("Engines cannot sleep during a rollout. Wait for its batch first.")
        self.engines.sleep(self._trainer.weights.serving)

    def wake(self) -> None:
        if self.engines.may_be_asleep:
            self._ranks.collective_rpc(TrainerWorker.free_cached_memory)
            self.engines.wake()

    def submit(self, prompts: list[Prompt]) -> Rollout:
        """Verifies the engines, distils a draft if needed, and begins to sample."""
        with self._lock:
            self._verify_before_rollout()
            if (eagle3 := self._trainer.eagle3) and eagle3.needs_distilling:
                with self._iteration.timing("draft"):
                    self._distill(prompts)
            return self._sampling.start(self._trainer.weights.serving, prompts, self.step)

    def collect(self, prompts: list[Prompt] | None = None) -> Groups:
        """Returns the groups of a new rollout of `prompts`, or else of the oldest one under way."""
        with self._lock:
            rollout = self._sampling.claim(self.submit(prompts) if prompts else None)
        since = time.perf_counter()
        try:
            with self._training_meanwhile() as end_training:
                groups = self._wait("Rolling out", rollout, end_training)
        except BaseException:
            with self._keeping_the_first_error(always=True):
                self.run.log_trajectories(self.step, (e for g in rollout.groups for e in g))
            raise
        with self._lock:
            iteration, episodes = self._iteration, [e for group in groups for e in group]
            iteration.add_time("rollout", since)
            iteration.groups += groups
            iteration.sampling_s += rollout.seconds
            per_engine = len(episodes) // max(1, len(self._trainer.weights.serving))
            limit = self._config.rollout.episodes_per_engine
            iteration.concurrency = max(iteration.concurrency, min(limit, per_engine))
            self.run.log_trajectories(iteration.step, episodes)
            self._freeze_probe([group[0] for group in groups if group[0].turns])
        if any(episode.reward is None and not episode.error for episode in episodes):
            raise TaskError("An episode has no reward. Give `reward`, or define the environment's.")
        return groups

    def evaluate(
        self, prompts: list[Prompt], name: str, changes: dict[str, Any]
    ) -> dict[str, float]:
        """Samples episodes that only the `eval/` metrics see, and returns those."""
        settings = self._sampling.evaluation_settings(name, changes)
        with self._lock:
            self._verify_before_rollout()
            with self._iteration.timing("eval"), self._monitor.ignoring_traffic():
                serving = self._trainer.weights.serving
                rollout = self._sampling.start(serving, prompts, self.step, settings)
                try:
                    groups = self._wait("Evaluating", self._sampling.claim(rollout))
                finally:
                    self.run.log_trajectories(
                        self.step, (e for g in rollout.groups for e in g), name
                    )
            return measured_only(self._iteration.add_evaluation(name, groups))

    def sync(self, extra: Mapping[str, float], logprob_gap: float | None) -> dict[str, float]:
        """Trains the draft, pushes both models, checks the engines, and returns the logged row."""
        with self._lock:
            self._sampling.check_staleness(self.step + 1)
            return self._sync(extra, logprob_gap)

    def _sync(self, extra: Mapping[str, float], logprob_gap: float | None) -> dict[str, float]:
        iteration, trainer, version = self._iteration, self._trainer, self.step + 1
        traffic = iteration.traffic()
        if logprob_gap is None:
            with iteration.timing("checks"):
                logprob_gap = self._stale_gap()
        reading = PolicyReading(logprob_gap, extra.get(GRAD_NORM_KEY), trainer.is_float32)
        self._monitor.after_training(reading)
        was_sound = self._monitor.policy_is_sound
        sampled = [e.tokens[at] for e in iteration.episodes for at in e.sampled_positions]
        with stage("Training the draft"), iteration.timing("draft"):
            draft_metrics = self._ranks.collective_rpc(
                TrainerWorker.update, torch.tensor(sampled), iteration.step, iteration.sampling_s
            )
        with progress("Syncing"):
            with iteration.timing("sync"):
                reports = self._push(version)
            with iteration.timing("checks"):
                self._monitor.after_sync(reports, traffic, may_defer=self._works_during_rollout)
        own: Metrics = {STEP_KEY: iteration.step}
        with self._monitor.tolerating("the episodes' metrics"):
            own = iteration.metrics()
        measured = {
            **own,
            **draft_metrics,
            "sync/target_version": version,
            "sync/draft_version": trainer.draft.version if trainer.draft else None,
        }
        episodes = map(EpisodeRow.of, iteration.episodes)
        row = self._monitor.end_step(traffic, trainer.steps, measured, episodes, extra)
        self._iteration = Iteration(step=version)
        self._saver.end_step(iteration.step, row, was_sound=was_sound)
        self._enforce()
        return row

    def _stale_gap(self) -> float | None:
        """Measures the log-prob gap where no token of the batch is of the current weights."""
        if not self._engines_are_current or self.engines.may_be_asleep:
            return None
        scores = [one for own in self._ranks.gather_rpc(TrainerWorker.stale_scores) for one in own]
        engines = list(map(self.engines.client, self._trainer.weights.serving))
        return run_sync(rescored_gap(engines, scores)) if scores and engines else None

    def _freeze_probe(self, episodes: Sequence[Trajectory]) -> None:
        """Makes the prompts of these episodes the probe, if it is not frozen yet.

        A forced tool call keeps its grammar, which makes replies long enough to measure.
        Unconstrained replies may end at once.
        """
        if episodes:
            forced = self._config.rollout.forces_a_call
            constraint = episodes[0].turns[0].constraint if forced else None
            prompts = [episode.prompt_tokens for episode in episodes]
            self._monitor.fleet.freeze_probe(prompts, constraint.request if constraint else {})

    def _require_current_engines(self) -> None:
        if not self._engines_are_current:
            raise SyncError("The last sync failed, so engines may be stale. Call `sync` again.")

    def _verify_before_rollout(self) -> None:
        """Repairs any engine that has changed since the last sync, before it samples anything."""
        self._require_current_engines()
        if self._monitor.policy.is_not_finite_on_engines:  # sampling might kill a GPU engine
            raise DivergedError(
                "The policy has diverged: its log-probs are not finite. Resume from the last sound "
                "checkpoint with a lower learning rate, or load sound weights and call `sync`."
            )
        with self._iteration.timing("sync"):
            self.wake()
        with self._iteration.timing("checks"):
            if run_sync(self._trainer.weights.is_intact()):
                return
        with stage("Repairing engines"), self._iteration.timing("sync"):
            reports = self._push(self.step)
        with self._iteration.timing("checks"):
            self._monitor.after_sync(reports)
        self._enforce()

    def _restart_dead(self, suspects: Collection[str] = ()) -> bool:
        causes = self.engines.restart_dead(suspects)
        self._monitor.fleet.why_engines_ended |= causes
        for rollout in self._sampling.pending if causes else ():
            rollout.met_a_restart = True
        return bool(causes)

    def _push(self, version: int) -> list[EngineReport]:
        """Syncs the policy and the draft into the engines, and restarts engines that have died."""
        self._engines_are_current = False
        try:
            self.wake()
            self._restart_dead()
            for tries_left in reversed(range(_PUSH_TRIES)):
                try:
                    urls = self.engines.urls
                    reports = self._ranks.collective_rpc(TrainerWorker.push, urls, version)
                    break
                except SyncError as error:
                    if not (tries_left and self._restart_dead([r.url for r in error.reports])):
                        self._monitor.after_sync(error.reports)  # for the run's events
                        raise
            self._engines_are_current = True
        finally:
            serving = self._trainer.weights.serving if self._engines_are_current else ()
            self._sampling.confine_to(serving)
        if (draft := self._trainer.draft) and draft is not self._saved_draft:
            draft.save(self.run.draft)
            self._saved_draft = draft
        return reports

    def _training_meanwhile(self) -> AbstractContextManager[Callable[[], None]]:
        """Predicts the probe and trains the draft during the block, if the config says so."""

        def work() -> None:
            self._monitor.finish_check()  # first, while the draft is the one that was probed
            self._ranks.collective_rpc(TrainerWorker.train_during_rollout, self.step)

        if self._works_during_rollout:
            return meanwhile(work, self._trainer.rollout_ended)
        return nullcontext(lambda: None)

    def _wait(
        self, title: str, rollout: Rollout, free_ranks: Callable[[], None] = lambda: None
    ) -> Groups:
        def recover(rollout: Rollout) -> Sequence[str] | None:
            with self._lock:
                self._require_current_engines()
                if self._restart_dead(rollout.suspects):
                    free_ranks()
                    self._monitor.after_sync(self._push(self.step))
                return self._trainer.weights.serving if rollout.met_a_restart else None

        try:
            return rollout.wait(title, recover)
        finally:
            self._sampling.forget(rollout)

    def _distill(self, prompts: list[Prompt]) -> None:
        """Samples episodes, distils the first draft from them, and pushes it."""
        data, count = self._config.data, self._config.draft.distill_episodes
        if data.prompts:
            prompts = data.read(data.prompts, labels_optional=self._labels_are_optional)
            Random(self._config.seed).shuffle(prompts)
        serving, chosen = self._trainer.weights.serving, list(islice(cycle(prompts), count))
        rollout = self._sampling.start(serving, chosen, self.step, samples=1)
        groups = self._wait("Sampling for the draft", self._sampling.claim(rollout))
        episodes = [DistillSample.of(episode) for (episode,) in groups if not episode.error]
        note("No draft was given, so one is distilled from the policy's own episodes.")
        self._ranks.collective_rpc(TrainerWorker.distill, episodes, self.step)
        self._monitor.after_sync(self._push(self.step))
        self._monitor.restart_speedup()
