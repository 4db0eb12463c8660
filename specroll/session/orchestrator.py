"""The part of a session that runs only on rank 0."""

import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext, suppress
from itertools import chain, cycle, islice
from pathlib import Path
from random import Random
from threading import RLock
from typing import Any

from rollout import Prompt, RolloutError, TaskError, Trajectory
from rollout.metrics import STEP_KEY, Metrics, measured_only
from rollout.trajectory import sequences_of
from sglang_bridge.exactness import require_reproducible_engines
from specroll.asyncio_utils import run_sync, worker_thread
from specroll.config.settings import EVALUATION_NAME, Config, evaluation_settings
from specroll.console import logging_to, note, progress, stage
from specroll.errors import ConfigError, HealthError
from specroll.hub import local_folder
from specroll.monitor.alarms import tolerating
from specroll.monitor.draft_use import DraftUseMeter
from specroll.monitor.episodes import EpisodeRow
from specroll.monitor.logger import RunLogger
from specroll.monitor.monitor import Monitor
from specroll.monitor.policy import GRAD_NORM_KEY, DivergedError, PolicyReading
from specroll.monitor.report.page import write_report
from specroll.monitor.traffic import LEARNING_ITERATIONS, Traffic
from specroll.monitor.wandb import WandbLogger
from specroll.session.engines import admin_key, open_engines
from specroll.session.iteration import Groups, Iteration
from specroll.session.placement import TrainerGpu
from specroll.session.rollouts import Rollout, Rollouts
from specroll.session.rpc import Ranks
from specroll.session.saving import Saver
from specroll.session.syncing import Syncer
from specroll.session.worker import TrainerWorker
from specroll.storage.checkpoints import Checkpoint
from specroll.storage.run_dir import RunFolder
from specroll.storage.untied import engine_model
from specroll.trainer.distill import DistillSample
from specroll.trainer.draft_learner import CAPTURED_KEY, DraftLearner, sampled_tokens
from specroll.trainer.gaps import rescored_gap

_MAX_RECOVERIES = 2
"""The most recoveries in one rollout. It is limited because a prompt may be killing the engine."""


class Orchestrator:
    """Owns the engines, the run folder and the monitor, and runs the phases of each iteration.

    It reaches the other ranks' `TrainerWorker` and `DraftLearner` through `Ranks`.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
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
        self._learner, model = trainer.learner, local_folder(config.model_name)
        key = admin_key(config, launching=engines is None)
        self._rollouts = Rollouts(config.rollout, model, task, key, config.seed)
        self._labels_are_optional = task["reward"] is None
        self._lock = RLock()  # a script may wait for a rollout in one thread, and sync in another
        self._iteration = Iteration(checkpoint.manifest.step if checkpoint else 0)
        self._failed = True  # until start-up has finished
        self._has_begun = False
        self._draft_use = DraftUseMeter()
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
            tracker = WandbLogger(config.wandb, run.path, config.model_dump(mode="json"), run.id)
            resources.callback(lambda: tracker.close(self._failed))
            resources.callback(self._write_report)
            if resume:
                tracker.catch_up(run.logged_rows())
            served = model if engines else engine_model(model, trainer.policy.source, run.path)
            # Or a resumed run would sample with the random numbers of its first iterations.
            seeded = config.model_copy(update={"seed": config.seed + 1000 * self.step})
            self.engines = resources.enter_context(
                open_engines(seeded, served, run, key, engines, gpus)
            )
            resources.callback(self.engines.wake)  # engines that were joined outlive the session
            resources.callback(self._rollouts.close)
            if config.engine.reproducible:
                run_sync(require_reproducible_engines(self.engines.urls, key))
            drafting = self.engines.drafting(config.draft.kind)
            self._draft_steps = drafting.steps if drafting else 0
            ranks.collective_rpc(trainer.start, self.engines.urls, key, drafting)
            resources.callback(trainer.weights.close)
            self._logger = RunLogger(run, tracker)
            self._monitor = Monitor(
                config.monitor,
                self.engines.client,
                self._logger,
                check_grammars=bool(
                    task["tools"] or task["environment"] or config.rollout.answer_schema
                ),
                algorithm=trainer.draft.algorithm if trainer.draft else None,
            )
            self._monitor.step = self.step
            self._monitor.ledger.trainer_gpus = [gpu.uuid for gpu in gpus]
            self._monitor.ledger.resume(run.logged_rows())
            self.syncer = Syncer(self.engines, ranks, trainer, self._rollouts, self._monitor, run)
            self.saver = Saver(config, run, ranks, trainer, self._monitor, self.step)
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
            self.syncer.check(self.syncer.push(self.step))
        self._monitor.enforce()
        self._monitor.restart_speedup()
        self._iteration = Iteration(self.step)  # its timings exclude start-up
        self.syncer.take_overhead_s()
        self._has_begun = True

    def _write_report(self) -> None:
        with tolerating("report.html", lambda alarm: note(f"Alarm: {alarm}")):
            if (self.run.path / "metrics.jsonl").exists():
                write_report(self.run.path)

    def close(self, error: BaseException | None = None) -> None:
        """Saves the draft, writes the report, and ends everything that the session started."""
        self._failed = failed = error is not None
        self.run.log_ending(error)
        # Once the disk is full, every later write fails too, and would hide the first error.
        with self._resources, suppress(OSError) if failed else nullcontext():
            last = measured_only(self._iteration.evaluation_metrics())
            row = {STEP_KEY: self.step, **last}
            if last:  # no sync will log it
                self._monitor.announce(self._logger.iteration(row, {}, []))
            if self._has_begun:  # a resume that could not load must leave the checkpoints alone
                self.saver.close(self.step, row)
            if self._ranks.size == 1 or not failed:  # after a failure, other ranks may not answer
                self.saver.save_draft(self.run.draft)

    def _enforce(self) -> None:
        """Raises `HealthError` for an alarm that stops the run, and first saves a sound policy."""
        try:
            self._monitor.enforce()
        except HealthError as error:
            if not isinstance(error, DivergedError):
                self.saver.save_at_stop(self.step)
            raise

    def sleep(self) -> None:
        if self._rollouts.pending:  # SGLang would die of it
            raise RolloutError("Engines cannot sleep during a rollout. Wait for its batch first.")
        self.syncer.sleep()

    def submit(self, prompts: list[Prompt]) -> Rollout:
        """Verifies the engines, distils a draft if needed, and begins to sample."""
        with self._lock:
            self._verify_before_rollout()
            if self._learner and self._learner.is_placeholder:
                with self._iteration.timing("draft"):
                    self._distill(prompts)
            return self._rollouts.start(self.syncer.serving, prompts, self.step)

    def collect(self, prompts: list[Prompt] | None = None) -> Groups:
        """Returns the groups of a new rollout of `prompts`, or else of the oldest one under way."""
        with self._lock:
            rollout = self.submit(prompts) if prompts else self._rollouts.oldest_unclaimed()
            rollout.is_claimed = True
        since = rollout.started if prompts else time.perf_counter()
        try:
            if self._learner and self._works_during_rollout:
                self._wait_and_train(rollout, self._learner)
            else:
                self._wait("Rolling out", rollout)
            groups = rollout.result()
        except BaseException:
            with suppress(OSError):  # it must not hide the first error
                self.run.log_trajectories(self.step, rollout.groups)
            raise
        with self._lock:
            iteration, episodes = self._iteration, rollout.episodes
            iteration.add_time("rollout", since)
            iteration.groups += groups
            iteration.sampling_s += rollout.seconds
            per_engine = len(episodes) // max(1, len(self._trainer.weights.serving))
            limit = self._config.rollout.episodes_per_engine
            iteration.concurrency = max(iteration.concurrency, min(limit, per_engine))
            self.run.log_trajectories(iteration.step, groups)
            self._freeze_probe([group[0] for group in groups if group[0].turns])
        if any(episode.reward is None and not episode.error for episode in episodes):
            raise TaskError(
                "An episode has no reward. Give `reward`, or return one from the environment "
                "or the agent."
            )
        return groups

    def evaluate(
        self, prompts: list[Prompt], name: str, changes: dict[str, Any]
    ) -> dict[str, float]:
        """Samples episodes that only the `eval/` metrics see, and returns those."""
        if not re.fullmatch(EVALUATION_NAME, name):
            raise ConfigError(
                f"An evaluation's name has letters, digits, - and _, unlike {name!r}."
            )
        settings = evaluation_settings(self._config.rollout, changes)
        with self._lock:
            self._verify_before_rollout()
            with self._iteration.timing("eval"), self._monitor.ignoring_traffic():
                rollout = self._rollouts.start(
                    self.syncer.serving, prompts, self.step, settings, purpose=f"eval/{name}"
                )
                try:
                    self._wait("Evaluating", rollout)
                    groups = rollout.result()
                finally:
                    self.run.log_trajectories(self.step, rollout.groups, name)
            return measured_only(self._iteration.add_evaluation(name, groups))

    def sync(self, extra: Mapping[str, float]) -> dict[str, float]:
        """Trains the draft, pushes both models, checks the engines, and returns the logged row."""
        with self._lock:
            iteration, trainer, monitor = self._iteration, self._trainer, self._monitor
            version, traffic = self.step + 1, iteration.traffic()
            if self._learner and self._config.draft.starts_untrained:
                traffic.judges_draft = self.step >= LEARNING_ITERATIONS
            self._rollouts.check_staleness(version)

            with iteration.timing("checks"):
                logprob_gap, bias = self._logprob_gap(), trainer.meter.bias
                monitor.judge_sampling(bias.total(self._ranks.gather_rpc(bias.own_tallies)))
            grad_norm = extra.get(GRAD_NORM_KEY)
            monitor.after_training(PolicyReading(logprob_gap, grad_norm, trainer.is_float32))
            was_sound = monitor.policy_is_sound

            with stage("Training the draft"), iteration.timing("draft"):
                measured = self._train_draft()
            with progress("Syncing"):
                with iteration.timing("sync"):
                    reports = self.syncer.push(version)
                with iteration.timing("checks"):
                    self.syncer.check(reports, traffic, may_defer=self._works_during_rollout)
            self._plan_next_round(traffic)
            pushes_s, capture_s = self.syncer.take_overhead_s(), trainer.take_capture_s()
            traffic.overhead_s = iteration.upkeep_s + pushes_s + capture_s

            measured |= {STEP_KEY: iteration.step, "sync/target_version": version}
            with monitor.tolerating("the episodes' metrics"):
                measured = iteration.metrics() | measured
            episodes = map(EpisodeRow.of, iteration.episodes)
            row = monitor.end_step(traffic, self._draft_steps, measured, episodes, extra)
            self._iteration, monitor.step = Iteration(version), version
            self._ranks.collective_rpc(trainer.meter.clear)
            self.saver.end_step(iteration.step, row, was_sound=was_sound)
            self._enforce()
            return row

    def _train_draft(self) -> Metrics:
        iteration, learner = self._iteration, self._learner
        if learner is None:
            return {}
        step, sampled = iteration.step, sampled_tokens(sequences_of(iteration.episodes))
        metrics = self._ranks.collective_rpc(learner.update, sampled, step)
        if not (self._trainer.has_captured and len(sampled)):
            del metrics[CAPTURED_KEY]  # the draft is meant to be frozen, or there was no rollout
        if learner.data_step is not None:
            metrics["draft/lag"] = step - learner.data_step
        return metrics | {"sync/draft_version": learner.draft.version}

    def _plan_next_round(self, traffic: Traffic) -> None:
        """Has the next iteration keep features only if a round will use them."""
        if self._learner is None or self._works_during_rollout:
            return
        left = self._config.steps - self.step - 1
        knows_end = "steps" in self._config.model_fields_set and left >= 0  # a script may go on
        engines, upkeep_s = self._monitor.fleet.handshakes(), self.syncer.take_delivery_s()
        use = self._draft_use.read(engines, traffic, upkeep_s, left if knows_end else None)
        is_due = self._ranks.collective_rpc(self._learner.review, use)
        self._ranks.collective_rpc(self._trainer.keep_features, is_due)

    def leave_out(self, seconds: float) -> None:
        """Ignores time in this iteration that was no part of the run."""
        self._iteration.leave_out(seconds)
        if self._learner:
            self._ranks.collective_rpc(self._learner.leave_out, seconds)

    def _logprob_gap(self) -> float | None:
        """Returns the gap. If no token is of the current weights, engines score some anew."""
        totals, counts = zip(*self._ranks.gather_rpc(self._trainer.meter.totals), strict=True)
        if sum(counts):
            return float(sum(totals) / sum(counts))
        if not self.syncer.serving or self.engines.may_be_asleep:
            return None
        scores = list(chain(*self._ranks.gather_rpc(self._trainer.meter.stale_scores)))
        engines = list(map(self.engines.client, self.syncer.serving))
        return run_sync(rescored_gap(engines, scores)) if scores else None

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

    def _verify_before_rollout(self) -> None:
        """Repairs any engine that has changed since the last sync, before it samples anything."""
        self.syncer.require_serving()
        if self._monitor.policy.is_not_finite_on_engines:  # sampling might kill a GPU engine
            raise DivergedError(
                "The policy has diverged: its log-probs are not finite. Resume from the last sound "
                "checkpoint with a lower learning rate, or load sound weights and call `sync`."
            )
        with self._iteration.timing("sync"):
            self.syncer.wake()
        with self._iteration.timing("checks"):
            if run_sync(self._trainer.weights.is_intact()):
                return
        with stage("Repairing engines"), self._iteration.timing("sync"):
            reports = self.syncer.push(self.step)
        with self._iteration.timing("checks"):
            self.syncer.check(reports)
        self._enforce()

    def _use_idle_ranks(self, learner: DraftLearner) -> None:
        self.syncer.finish_check()  # first, while the draft is the one that was probed
        self._ranks.collective_rpc(learner.train_during_rollout, self.step)

    def _wait_and_train(self, rollout: Rollout, learner: DraftLearner) -> None:
        """Waits for a rollout, while another thread judges the probe and trains the draft."""
        learner.rollout_ended.clear()
        with worker_thread() as thread:
            training = thread.submit(self._use_idle_ranks, learner)
            try:
                self._wait("Rolling out", rollout, training)
            finally:
                learner.rollout_ended.set()
            training.result()

    def _wait(self, title: str, rollout: Rollout, training: Future[None] | None = None) -> None:
        """Waits for a rollout. If it loses groups to an engine's death, they are sampled again."""
        try:
            rollout.wait(title)
            for _ in range(_MAX_RECOVERIES):
                if not rollout.lost:
                    break
                with self._lock:
                    self.syncer.require_serving()
                    if self.syncer.restart_dead(rollout.suspects):
                        if training and self._learner:  # the push needs the ranks
                            self._learner.rollout_ended.set()
                            training.result()
                        self.syncer.check(self.syncer.push(self.step))
                    if not rollout.met_a_restart:
                        break
                    rollout.start(self.syncer.serving)
                rollout.wait(title)
        finally:
            self._rollouts.end(rollout)

    def _distill(self, prompts: list[Prompt]) -> None:
        """Samples episodes, distils the first draft from them, and pushes it."""
        data, count = self._config.data, self._config.draft.episodes_to_distill
        if data.prompts:
            prompts = data.read(data.prompts, labels_optional=self._labels_are_optional)
            Random(self._config.seed).shuffle(prompts)
        chosen = list(islice(cycle(prompts), count))
        rollout = self._rollouts.start(
            self.syncer.serving, chosen, self.step, samples=1, purpose="distillation"
        )
        self._wait("Sampling for the draft", rollout)
        sound = (one for (one,) in rollout.result() if not one.error)
        episodes = list(map(DistillSample.of, sequences_of(sound)))
        note("No draft was given, so one is distilled from the policy's own episodes.")
        self._ranks.collective_rpc(self._trainer.distill, episodes, self.step)
        self.syncer.check(self.syncer.push(self.step))
        self.syncer.take_delivery_s()  # which is no cost of a round
        self.syncer.take_overhead_s()  # and is in the draft's time already
        self._monitor.restart_speedup()
