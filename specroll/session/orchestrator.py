"""The part of a session that runs only on rank 0."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any

import torch

from rollout import Prompt, RolloutManager, Trajectory
from rollout.agent_loop import Reward
from specroll.asyncio_utils import run_sync
from specroll.config import Config
from specroll.console import logging_to, progress, stage
from specroll.hub import local_folder
from specroll.monitor.logger import EpisodeRow, RunLogger
from specroll.monitor.monitor import Monitor
from specroll.monitor.report.page import write_report
from specroll.monitor.wandb import WandbLogger
from specroll.session.eagle3 import Eagle3Worker
from specroll.session.engines import admin_key, open_engines
from specroll.session.iteration import Iteration
from specroll.session.overlap import meanwhile
from specroll.session.retry import roll_out_with_recovery
from specroll.session.rpc import Ranks
from specroll.session.worker import TrainerWorker
from specroll.storage import checkpoints
from specroll.storage.checkpoints import Checkpoint, Manifest
from specroll.storage.run_dir import RunFolder
from specroll.trainer.distill import DistillSample
from weight_sync import EngineReport, SyncError


class Orchestrator:
    """Owns the engines, the run folder and the monitor, and runs the phases of each iteration.

    It reaches the policy and the draft on all ranks through `TrainerWorker`.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks[TrainerWorker],
        trainer: TrainerWorker,
        task: tuple[Reward, Sequence[Callable[..., Any]]],
        engines: Sequence[str] | None,
        out: str | Path | None,
        *,
        resume: bool,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._config, self._ranks, self._trainer = config, ranks, trainer
        reward, tools = task
        model = local_folder(config.model_name)
        key = admin_key(config, launching=engines is None)
        self._manager = RolloutManager(
            model, config.rollout, reward=reward, tools=tools, admin_key=key
        )
        self._iteration = Iteration(checkpoint.manifest.step if checkpoint else 0)
        self._failed = True  # until start-up has finished
        self._engines_are_current = False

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
            self.engines = resources.enter_context(open_engines(config, model, run, key, engines))
            resources.callback(self._manager.close)
            resources.callback(self.engines.wake)  # engines that were joined outlive the session
            ranks.collective_rpc(
                TrainerWorker.start,
                self.engines.urls,
                key,
                self.engines.drafting(config.draft.kind),
            )
            self._monitor = Monitor(
                config.monitor,
                self.engines.client,
                RunLogger(run, tracker),
                lambda: self.step,
                expect=lambda *probe: ranks.collective_rpc(TrainerWorker.expect, *probe),
                check_grammars=bool(tools or config.rollout.answer_schema),
                has_eagle3=trainer.eagle3 is not None,
            )
            if checkpoint:  # its policy is not loaded yet, so `Session.load` calls `begin`
                self._monitor.restore_probe(checkpoint.manifest.probe)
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
            self._monitor.check(self._push(self.step))
        self._monitor.enforce()
        self._monitor.restart_speedup()
        self._iteration = Iteration(self.step)  # its timings exclude start-up

    @contextmanager
    def _keeping_the_first_error(self) -> Iterator[None]:
        """Suppresses an `OSError` if the run has already failed.

        Once the disk is full, every later write fails too, and would hide the first error.
        """
        try:
            yield
        except OSError:
            if not self._failed:
                raise

    def _write_report(self) -> None:
        with self._keeping_the_first_error():
            if (self.run.path / "metrics.jsonl").exists():
                write_report(self.run.path)

    def close(self, *, failed: bool) -> None:
        """Saves the draft, writes the report, and ends everything that the session started."""
        self._failed = failed
        with self._resources, self._keeping_the_first_error():
            if self._ranks.size == 1 or not failed:  # after a failure, other ranks may not answer
                self._ranks.collective_rpc(TrainerWorker.save, self.run.draft)

    @contextmanager
    def checkpointing(self) -> Iterator[Path]:
        """Yields a new checkpoint's folder with the draft in it, and completes it afterwards."""
        eagle3 = self._trainer.eagle3
        manifest = Manifest(
            step=self.step,
            has_draft=bool(eagle3 and not eagle3.needs_distilling),
            draft_data_step=eagle3.data_step if eagle3 else None,
            probe=self._monitor.frozen_probe,
        )
        with checkpoints.writing(
            self.run.checkpoints, manifest, self._config.checkpoint.keep
        ) as folder:
            self._ranks.collective_rpc(TrainerWorker.save, folder / "draft")
            yield folder

    def sleep(self) -> None:
        self.engines.sleep(self._trainer.weights.serving)

    def wake(self) -> None:
        if self.engines.may_be_asleep:
            self._ranks.collective_rpc(TrainerWorker.free_cached_memory)
            self.engines.wake()

    def rollout(self, prompts: list[Prompt]) -> list[list[Trajectory]]:
        """Verifies the engines, distils a draft if needed, and samples a group per prompt."""
        if not self._engines_are_current:
            raise SyncError("The last sync failed, so engines may be stale. Call `sync` again.")
        iteration, settings = self._iteration, self._config.rollout
        self._verify_before_rollout()
        if (eagle3 := self._trainer.eagle3) and eagle3.needs_distilling:
            with iteration.timing("draft"):
                self._distill(eagle3, prompts)
        with iteration.timing("rollout"), self._training_meanwhile() as end_training:
            groups = self._sample("Rolling out", prompts, settings.samples_per_prompt, end_training)
        episodes = [episode for group in groups for episode in group]
        iteration.episodes += episodes
        per_engine = len(episodes) // len(self._trainer.weights.serving)
        iteration.concurrency = max(
            iteration.concurrency, min(settings.episodes_per_engine, per_engine)
        )
        self.run.log_trajectories(iteration.step, episodes)
        self._freeze_probe([group[0] for group in groups if group[0].turns])
        return groups

    def sync(self, extra: Mapping[str, float], logprob_gap: float | None) -> dict[str, float]:
        """Trains the draft, pushes both models, checks the engines, and returns the logged row."""
        iteration, trainer, version = self._iteration, self._trainer, self.step + 1
        sampled = [e.tokens[at] for e in iteration.episodes for at in e.sampled_positions]
        with stage("Training the draft"), iteration.timing("draft"):
            draft_metrics = self._ranks.collective_rpc(
                TrainerWorker.update, torch.tensor(sampled), iteration.step, iteration.rollout_s
            )
        traffic = iteration.traffic()
        with progress("Syncing"):
            with iteration.timing("sync"):
                reports = self._push(version)
            with iteration.timing("checks"):
                self._monitor.check(reports, traffic)
        measured = {
            **iteration.metrics(),
            **draft_metrics,
            "sync/target_version": version,
            "sync/draft_version": trainer.draft.version if trainer.draft else None,
            "train/logprob_gap": logprob_gap,
        }
        episodes = list(map(EpisodeRow.of, iteration.episodes))
        row = self._monitor.finish_step(traffic, trainer.steps, measured, episodes, extra)
        self._iteration = Iteration(step=version)
        self._monitor.enforce()
        return row

    def _freeze_probe(self, episodes: Sequence[Trajectory]) -> None:
        """Makes the prompts of these episodes the probe, if it is not frozen yet.

        A forced tool call keeps its grammar, which makes replies long enough to measure.
        Unconstrained replies may end at once.
        """
        if episodes:
            forced = self._config.rollout.forces_a_call and self._config.monitor.probe_with_grammar
            constraint = episodes[0].turns[0].constraint if forced else None
            prompts = [episode.prompt_tokens for episode in episodes]
            self._monitor.freeze_probe(prompts, constraint.request if constraint else {})

    def _verify_before_rollout(self) -> None:
        """Repairs any engine that has changed since the last sync, before it samples anything."""
        with self._iteration.timing("sync"):
            self.wake()
        with self._iteration.timing("checks"):
            if run_sync(self._trainer.weights.is_intact()):
                return
        with stage("Repairing engines"), self._iteration.timing("sync"):
            reports = self._push(self.step)
        with self._iteration.timing("checks"):
            self._monitor.check(reports)
        self._monitor.enforce()

    def _push(self, version: int) -> list[EngineReport]:
        """Syncs the policy and the draft into the engines, and restarts engines that have died."""

        def push() -> list[EngineReport]:
            return self._ranks.collective_rpc(TrainerWorker.push, self.engines.urls, version)

        self._engines_are_current = False
        self.wake()
        self.engines.restart_dead()
        try:
            reports = push()
        except SyncError as error:
            if not self.engines.restart_dead([report.url for report in error.reports]):
                self._monitor.check(error.reports)  # records the cause in the run's events
                raise
            reports = push()
        self._engines_are_current = True
        if (draft := self._trainer.draft) and draft is not self._saved_draft:
            draft.save(self.run.draft)
            self._saved_draft = draft
        return reports

    def _training_meanwhile(self) -> AbstractContextManager[Callable[[], None]]:
        """Trains the draft during the block if the config says so. See `meanwhile`."""
        if not self._config.draft.train_during_rollout:
            return nullcontext(lambda: None)
        train = partial(self._ranks.collective_rpc, TrainerWorker.train_during_rollout, self.step)
        return meanwhile(train, self._trainer.rollout_ended)

    def _sample(
        self,
        title: str,
        prompts: list[Prompt],
        samples: int,
        free_ranks: Callable[[], None] = lambda: None,
    ) -> list[list[Trajectory]]:
        def recover(suspects: set[str]) -> bool:
            if is_back := self.engines.restart_dead(suspects):
                free_ranks()
                self._monitor.check(self._push(self.step))
            return is_back

        return roll_out_with_recovery(
            title,
            prompts,
            lambda chosen, on_group: self._manager.rollout(
                self._trainer.weights.serving,
                chosen,
                samples_per_prompt=samples,
                weight_version=str(self.step),
                on_group=on_group,
            ),
            recover,
        )

    def _distill(self, eagle3: Eagle3Worker, prompts: list[Prompt]) -> None:
        """Samples episodes, distils the first draft from them, and pushes it."""
        data, count = self._config.data, self._config.draft.distill_episodes
        if data.prompts:
            prompts = data.read(data.prompts)
            Random(self._config.seed).shuffle(prompts)
        groups = self._sample("Sampling for the draft", list(islice(cycle(prompts), count)), 1)
        episodes = [DistillSample.of(episode) for (episode,) in groups if not episode.error]
        eagle3.distill(episodes, self.step)
        self._monitor.check(self._push(self.step))
        self._monitor.restart_speedup()
