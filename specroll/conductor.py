"""A session's first rank: it owns the engines and the run folder, and orders each iteration."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any

import torch

from rollout import Prompt, RolloutManager, Trajectory
from rollout.player import Reward
from rollout.tracking import Tracker
from sglang_bridge.local_ray import ray_instance
from sglang_bridge.router import engines_behind
from specroll import engines as fleet
from specroll.blocking import wait_for
from specroll.config import Config
from specroll.console import progress
from specroll.distilling import Episode
from specroll.hub import local_folder
from specroll.iteration import Iteration
from specroll.monitor import Monitor
from specroll.ranks import Ranks
from specroll.recorder import Recorder, Shown
from specroll.report.page import write_report
from specroll.run_folder import RunFolder
from specroll.trainer_rank import TrainerRank
from weight_sync import EngineReport, SyncError


class Conductor:
    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        trainer: TrainerRank,
        task: tuple[Reward, Sequence[Callable[..., Any]]],
        engines: Sequence[str] | None,
        out: str | Path | None,
    ) -> None:
        self._config, self._ranks, self._trainer = config, ranks, trainer
        (reward, tools), model = task, local_folder(config.model)
        key = fleet.admin_key(launching=engines is None)
        self._manager = RolloutManager(
            model, config.rollout, reward=reward, tools=tools, admin_key=key
        )
        self._iteration = Iteration(step=0)
        self._failed = True

        self.run = RunFolder(out, config)
        trainer.draft.save(self.run.draft)  # engines start from it
        self._saved_draft = trainer.draft
        with ExitStack() as resources:
            tracker = Tracker(config.wandb, self.run.path, config.model_dump(mode="json"))
            resources.callback(lambda: tracker.close(self._failed))
            resources.callback(lambda: self._iteration.step and write_report(self.run.path))
            self._recorder = Recorder(self.run, tracker)
            if engines is None:
                engines = resources.enter_context(fleet.launch(config, model, self.run, key))
            self.engines = tuple(wait_for(engines_behind(engines)))
            if config.rollout.workers:
                resources.enter_context(ray_instance(self.run.logs / "ray"))
                resources.callback(self._manager.close)
            ranks.everywhere(
                trainer.start, self.engines, key, fleet.common_draft_steps(self.engines, key)
            )
            self._monitor = Monitor(
                config.monitor,
                key,
                lambda alarm, is_news: self._recorder.event(self._iteration.step, alarm, is_news),
                expect=partial(ranks.everywhere, trainer.expect),
                check_grammars=bool(tools or config.rollout.answer_schema),
            )
            self._monitor.check(self._push(version=0))
            self._monitor.enforce()
            self._resources = resources.pop_all()
        self._iteration, self._failed = Iteration(step=0), False  # start-up is no part of it

    def close(self, *, failed: bool) -> None:
        self._failed = failed
        with self._resources:
            if self._ranks.size == 1 or not failed:  # or else the other ranks may be anywhere
                self._ranks.everywhere(self._trainer.save, self.run.draft)

    def rollout(self, prompts: list[Prompt]) -> list[list[Trajectory]]:
        if not self._engines_are_current:
            raise SyncError("The last sync failed, so engines may be stale. Call `sync` again.")
        now, settings = self._iteration, self._config.rollout
        self._guard()
        if self._trainer.needs_distilling:
            with now.timing("draft"):
                self._distill(prompts)
        with now.timing("rollout"):
            groups = self._sample("Rolling out", prompts, settings.samples_per_prompt)
        episodes = [episode for group in groups for episode in group]
        now.episodes += episodes
        per_engine = len(episodes) // len(self._trainer.weights.serving)
        now.concurrency = max(now.concurrency, min(settings.episodes_per_engine, per_engine))
        self.run.log_trajectories(now.step, episodes)
        self._fix_probe([group[0] for group in groups if group[0].turns])
        return groups

    def sync(self, extra: Mapping[str, float], logprob_gap: float | None) -> dict[str, float]:
        now, trainer, version = self._iteration, self._trainer, self._iteration.step + 1
        sampled = [e.tokens[at] for e in now.episodes for at in e.sampled_positions]
        with now.timing("draft"):
            draft_metrics = self._ranks.everywhere(trainer.update, torch.tensor(sampled), now.step)
        traffic = now.traffic()
        with progress("Syncing"):
            with now.timing("sync"):
                reports = self._push(version)
            with now.timing("checks"):
                self._monitor.check(reports, traffic)
        measured = {
            **now.metrics(),
            **draft_metrics,
            **self._monitor.summarise(traffic, trainer.steps),
            "sync/target_version": version,
            "sync/draft_version": trainer.draft.version,
            "train/logprob_gap": logprob_gap,
        }
        row = {key: value for key, value in measured.items() if value is not None}
        row |= {key: value for key, value in extra.items() if key not in row}
        engines = self._monitor.engine_metrics(traffic, trainer.steps)
        self._recorder.iteration(row, engines, list(map(Shown.of, now.episodes)))
        self._iteration = Iteration(step=version)
        self._monitor.end_iteration()
        return row

    def _fix_probe(self, episodes: Sequence[Trajectory]) -> None:
        """A forced call makes replies long enough to probe with. Free ones may end at once."""
        if episodes:
            forced = self._config.rollout.forces_a_call and self._config.monitor.probe_with_grammar
            constraint = episodes[0].turns[0].constraint if forced else None
            prompts = [episode.prompt_tokens for episode in episodes]
            self._monitor.fix_probe(prompts, constraint.request if constraint else {})

    def _guard(self) -> None:
        """What has changed since the sync is put right before it can sample anything."""
        with self._iteration.timing("checks"):
            if wait_for(self._trainer.weights.is_intact()):
                return
        with self._iteration.timing("sync"):
            reports = self._push(self._iteration.step)
        with self._iteration.timing("checks"):
            self._monitor.check(reports)
        self._monitor.enforce()

    def _push(self, version: int) -> list[EngineReport]:
        self._engines_are_current = False
        try:
            reports = self._ranks.everywhere(self._trainer.push, version)
        except SyncError as error:
            self._monitor.check(error.reports)  # which names the cause in the run's events
            raise
        self._engines_are_current = True
        if (draft := self._trainer.draft) is not self._saved_draft:
            draft.save(self.run.draft)
            self._saved_draft = draft
        return reports

    def _sample(self, title: str, prompts: list[Prompt], samples: int) -> list[list[Trajectory]]:
        with progress(title, len(prompts)) as advance:
            playing = self._manager.rollout(
                self._trainer.weights.serving,
                prompts,
                samples_per_prompt=samples,
                weight_version=str(self._iteration.step),
                on_group=lambda *_: advance(),
            )
            return wait_for(playing)

    def _distill(self, prompts: list[Prompt]) -> None:
        data, count = self._config.data, self._config.draft.distill_episodes
        if data.prompts:
            prompts = data.read(data.prompts)
            Random(self._config.seed).shuffle(prompts)
        groups = self._sample("Sampling for the draft", list(islice(cycle(prompts), count)), 1)
        episodes = [Episode.of(episode) for (episode,) in groups if not episode.error]
        self._trainer.distill(episodes, self._iteration.step)
        self._monitor.check(self._push(self._iteration.step))
