"""What a training script talks to."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from random import Random
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist
from torch import nn

from draft.target import HuggingFaceTarget
from rollout import Prompt, RolloutManager, TaskError
from rollout.player import Reward
from rollout.tracking import Tracker
from sglang_bridge.client import EngineClient, distinct_urls
from sglang_bridge.local_ray import ray_instance
from sglang_bridge.router import engines_behind
from specroll import engines as fleet
from specroll.batch import Batch
from specroll.blocking import wait_for
from specroll.capture import Capture
from specroll.config import Config, load_config
from specroll.console import progress
from specroll.distilling import Episode
from specroll.errors import ConfigError
from specroll.hub import local_folder
from specroll.iteration import Iteration
from specroll.monitor import Monitor
from specroll.packing import Packer
from specroll.recorder import Recorder
from specroll.report.page import write_report
from specroll.run_folder import RunFolder
from specroll.session_draft import SessionDraft, starting_draft
from weight_sync import EngineReport, SyncError


class Session:
    """Speculative rollouts for `policy`, from engines that are proved to hold it.

    Launches the configured engines, or joins the running ones at `engines`. Writes the run folder
    `out`, by default `runs/<time>`. Use it in a `with` block, or call `close`.
    """

    def __init__(
        self,
        config: Config | str | Path,
        *,
        policy: nn.Module,
        reward: Reward,
        tools: Iterable[Callable[..., Any]] = (),
        engines: Sequence[str] | None = None,
        out: str | Path | None = None,
    ) -> None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise ConfigError("A Session works with one trainer process. Run without torchrun.")
        try:
            engines = None if engines is None else distinct_urls(engines)
        except ValueError as error:
            raise ConfigError(f"{error} Or leave `engines` out, to launch some.") from None
        self.config = config = config if isinstance(config, Config) else load_config(config)
        model = local_folder(config.model)
        self._target = HuggingFaceTarget(policy)
        self._packer = Packer(policy, config.train.share_prefixes)
        tools = list(tools)
        key = fleet.admin_key(launching=engines is None)
        self._manager = RolloutManager(
            model, config.rollout, reward=reward, tools=tools, admin_key=key
        )
        draft = starting_draft(config, model, self._target)
        self._iteration = Iteration(step=0)
        self._failed = True

        self._run = RunFolder(out, config)
        self.out = self._run.path
        draft.save(self._run.draft)  # engines start from it
        self._saved_draft = draft
        with ExitStack() as resources:
            tracker = Tracker(config.wandb, self.out, config.model_dump(mode="json"))
            resources.callback(lambda: tracker.close(self._failed))
            resources.callback(lambda: self._iteration.step and write_report(self.out))
            self._recorder = Recorder(self._run, tracker)
            if engines is None:
                engines = resources.enter_context(fleet.launch(config, model, self._run, key))
            else:
                engines = wait_for(engines_behind(engines))
            if config.rollout.workers:
                resources.enter_context(ray_instance(self._run.logs / "ray"))
                resources.callback(self._manager.close)
            self.engines = tuple(engines)
            steps = fleet.common_draft_steps(self.engines, key)
            self._draft = SessionDraft(draft, config, self._target, self._packer, steps)
            self._monitor = Monitor(
                config.monitor,
                [EngineClient(url, key, config.sync.deadline_s) for url in self.engines],
                lambda alarm, is_news: self._recorder.event(self._iteration.step, alarm, is_news),
                expect=self._draft.expect,
                check_grammars=bool(tools or config.rollout.answer_schema),
            )
            self._sync = fleet.weight_sync(config, self.engines, key)
            self._monitor.check(self._push(version=0))
            self._monitor.enforce()
            resources.callback(self._draft.save, self._run.draft)
            self._resources = resources.pop_all()
        self._iteration, self._failed = Iteration(step=0), False  # start-up is no part of it

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._failed = error is not None
        self.close()

    def close(self) -> None:
        """Ends the engines, Ray instance and wandb run that this session started."""
        self._resources.close()

    def rollout(self, prompts: Iterable[Prompt | str]) -> Batch:
        """A group of scored episodes per prompt. The first call distils a draft, if need be."""
        if isinstance(prompts, str):
            raise TaskError("`rollout` takes a list of prompts. Put this one in a list.")
        given = [prompt if isinstance(prompt, Prompt) else Prompt(prompt) for prompt in prompts]
        if not given:
            raise TaskError("`rollout` needs at least one prompt.")
        if not self._engines_are_current:
            raise SyncError("The last sync failed, so engines may be stale. Call `sync` again.")
        now, settings = self._iteration, self.config.rollout
        self._guard()
        if self._draft.needs_distilling:
            with now.timing("draft"):
                self._distill(given)
        with now.timing("rollout"):
            batch = self._sample("Rolling out", given, settings.samples_per_prompt)
        episodes = batch.trajectories + batch.failed
        now.episodes += episodes
        per_engine = min(settings.episodes_per_engine, len(episodes) // len(self._sync.serving))
        now.concurrency = max(now.concurrency, per_engine)
        self._run.log_trajectories(now.step, episodes)
        self._fix_probe(batch)
        return batch

    @contextmanager
    def capture(self, batch: Batch) -> Iterator[None]:
        """Keeps the draft's features from the policy's forward passes over `batch.split(...)`."""
        capture = Capture(batch, self._draft.keep)
        with self._target.watch(self._draft.layers, capture):
            yield
        if not capture.logprob_gaps:
            raise RuntimeError(
                "Nothing was captured, so the draft cannot learn. Inside `capture`, call "
                "`policy(**part.inputs)` for the parts of `batch.split(n)`."
            )
        self._iteration.logprob_gaps += capture.logprob_gaps

    def sync(self, metrics: Mapping[str, float] | None = None) -> dict[str, float]:
        """Ends the iteration: trains the draft, pushes policy and draft, verifies and logs.

        `metrics` are logged along with ours. Returns all that was logged.
        """
        now, draft, version = self._iteration, self._draft, self._iteration.step + 1
        extra = {key: float(value) for key, value in (metrics or {}).items()}
        with now.timing("draft"):
            draft_metrics = draft.update(now.episodes, now.step)
        traffic = now.traffic()
        with progress("Syncing"):
            with now.timing("sync"):
                reports = self._push(version)
            with now.timing("checks"):
                self._monitor.check(reports, traffic)
        measured = {
            **now.metrics(),
            **draft_metrics,
            **self._monitor.summarise(traffic, draft.steps),
            "sync/target_version": version,
            "sync/draft_version": draft.current.version,
        }
        row = {key: value for key, value in measured.items() if value is not None}
        row |= {key: value for key, value in extra.items() if key not in row}
        self._recorder.iteration(
            row, self._monitor.engine_metrics(traffic, draft.steps), now.episodes
        )
        self._iteration = Iteration(step=version)
        self._monitor.end_iteration()
        return row

    def _fix_probe(self, batch: Batch) -> None:
        """A forced call makes replies long enough to probe with. Free ones may end at once."""
        first = batch.groups[0][0]
        constraint = first.turns[0].constraint if self.config.rollout.forces_a_call else None
        prompts = [group[0].prompt_tokens for group in batch.groups]
        self._monitor.fix_probe(prompts, constraint.request if constraint else {})

    def _guard(self) -> None:
        """What has changed since the sync is put right before it can sample anything."""
        with self._iteration.timing("checks"):
            if wait_for(self._sync.is_intact()):
                return
        with self._iteration.timing("sync"):
            reports = self._push(self._iteration.step)
        with self._iteration.timing("checks"):
            self._monitor.check(reports)
        self._monitor.enforce()

    def _push(self, version: int) -> list[EngineReport]:
        policy, draft = self._target.model, self._draft.current
        self._engines_are_current = False
        try:
            reports = wait_for(self._sync.sync(target=policy, draft=draft, version=version))
        except SyncError as error:
            self._monitor.check(error.reports)  # which names the cause in the run's events
            raise
        self._engines_are_current = True
        if draft is not self._saved_draft:
            draft.save(self._run.draft)
            self._saved_draft = draft
        return reports

    def _sample(self, description: str, prompts: list[Prompt], samples: int) -> Batch:
        with progress(description, len(prompts)) as advance:
            playing = self._manager.rollout(
                self._sync.serving,
                prompts,
                samples_per_prompt=samples,
                weight_version=str(self._iteration.step),
                on_group=lambda *_: advance(),
            )
            return Batch(wait_for(playing), self._packer, self.config.rollout.temperature)

    def _distill(self, prompts: list[Prompt]) -> None:
        data, count = self.config.data, self.config.draft.distill_episodes
        if data.prompts:
            prompts = data.read(data.prompts)
            Random(self.config.seed).shuffle(prompts)
        batch = self._sample("Sampling for the draft", list(islice(cycle(prompts), count)), 1)
        self._draft.distill(list(map(Episode.of, batch.trajectories)), self._iteration.step)
        self._monitor.check(self._push(self._iteration.step))
