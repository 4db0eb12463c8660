"""Runs the benchmark. The arms take turns, so that a change in machine speed affects all alike."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch

from draft.kinds import kind_to_train
from rollout import Prompt, RolloutManager
from rollout.metrics import counts_by_engine
from rollout.trajectory import sequences_of
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.environment import variables_set
from sglang_bridge.protocol import ADMIN_KEY_VARIABLE
from specroll.asyncio_utils import run_sync
from specroll.bench.arms import ARMS, ONLINE, Arm, open_arms, start_engines, with_overrides
from specroll.bench.results import Results, Rollout
from specroll.config.settings import Config
from specroll.console import note, silence_transformers
from specroll.draft_tools.train import train_draft
from specroll.grpo import Learner, shuffled_forever
from specroll.hub import DRAFT_FILES, local_folder
from specroll.monitor.trends import SpeedupWatch
from specroll.session.engines import admin_key
from specroll.session.session import Session
from specroll.session.worker import untrained_draft
from specroll.storage.run_dir import claimed
from specroll.task import Task

T = TypeVar("T")
_MIN_EPISODES = 8
_WARM_UP_TOKENS = 24


@dataclass(frozen=True)
class Plan:
    """What to measure: the batch sizes, the rounds at each, and the number of whole iterations."""

    batch_sizes: Sequence[int]
    rounds: int
    iterations: int


def _rotated_arms(number: int) -> list[str]:
    return [ARMS[(number + place) % len(ARMS)] for place in range(len(ARMS))]


def _split(prompts: list[Prompt]) -> list[list[Prompt]]:
    """Returns separate prompts for distilling, for the iterations and for the timed rollouts."""
    if not (eighth := len(prompts) // 8):
        return [prompts] * 3
    return [prompts[: -2 * eighth], prompts[-2 * eighth : -eighth], prompts[-eighth:]]


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def _turn(arms: Mapping[str, Arm], name: str, work: Callable[[], T]) -> tuple[T, float]:
    """Times one arm's work, and keeps it out of the time by which the others budget their own."""
    result, seconds = _timed(work)
    for other, arm in arms.items():
        if other != name and isinstance(arm, Session):
            arm._orchestrator.leave_out(seconds)
    return result, seconds


def _iterate(arms: Mapping[str, Arm], learner: Learner, number: int) -> dict[str, dict[str, float]]:
    """Runs one iteration on each arm, and returns the seconds by arm and phase.

    The policy step is the same work in every arm, so it runs once, on the online arm's episodes,
    and all get its time. Each arm's rollout time is scaled to that many tokens.
    """
    prompts, order, online = learner.next_prompts(), _rotated_arms(number), arms[ONLINE]
    rollouts = {name: _turn(arms, name, partial(arms[name].rollout, prompts)) for name in order}
    batch = rollouts[ONLINE][0]

    def train() -> float:
        """Returns the time of the step, without that of the capture."""
        assert isinstance(online, Session)
        with online.capture(batch):
            _, backward_s = _timed(partial(learner.backward, batch))
        return backward_s - batch._capture_s + _timed(learner.step)[1]

    train_s, with_capture_s = _timed(train)
    capture_s = dict.fromkeys(ARMS, 0.0) | {ONLINE: with_capture_s - train_s}
    return {
        name: {
            "rollout": seconds * batch.sampled_tokens / max(1, own.sampled_tokens),
            "train": train_s,
            "upkeep": _turn(arms, name, arms[name].sync)[1] + capture_s[name],
        }
        for name, (own, seconds) in rollouts.items()
    }


def _roll_out(manager: RolloutManager, engine: EngineClient, prompts: Sequence[Prompt]) -> Rollout:
    watch = SpeedupWatch(since=[run_sync(engine.handshake())])
    groups, seconds = _timed(lambda: run_sync(manager.rollout([engine.url], prompts)))
    episodes = [episode for group in groups for episode in group]
    counts = AcceptCounts.total(counts_by_engine(episodes).values())
    return Rollout(
        tokens=sum(sum(one.loss_mask) for one in sequences_of(episodes)),
        seconds=seconds,
        verify_steps=counts.verify_steps,
        accepted=counts.accepted,
        estimated_speedup=watch.observe([run_sync(engine.handshake())], seconds)[0],
    )


def _warm_up(engines: Mapping[str, EngineClient], config: Config, task: Task, size: int) -> None:
    """Plays short episodes at one batch size, since first steps and first rewards are slow."""
    samples = min(size, config.rollout.samples_per_prompt)
    changes = {
        "episodes_per_engine": size,
        "samples_per_prompt": samples,
        "max_response_tokens": min(_WARM_UP_TOKENS, config.rollout.max_response_tokens),
        "workers": 0,
    }
    settings = with_overrides(config, rollout=changes).rollout
    manager = RolloutManager(local_folder(config.model_name), settings, **task.functions)
    prompts = list(islice(shuffled_forever(task.prompts, config.seed), math.ceil(size / samples)))
    for engine in engines.values():
        _roll_out(manager, engine, prompts)


def _sweep(
    engines: Mapping[str, EngineClient], config: Config, task: Task, size: int, rounds: int
) -> list[dict[str, Rollout]]:
    """Times `rounds` rollouts of each arm at one batch size, without the reward."""
    settings = with_overrides(config, rollout={"episodes_per_engine": size, "workers": 0}).rollout
    manager = RolloutManager(
        local_folder(config.model_name),
        settings,
        tools=task.tools,
        environment=task.environment,
        agent=task.agent,
    )
    order = shuffled_forever(task.prompts, config.seed + size)
    count = math.ceil(max(size, _MIN_EPISODES) / settings.samples_per_prompt)
    measured = []
    for number in range(rounds):
        prompts = list(islice(order, count))
        measured.append(
            {name: _roll_out(manager, engines[name], prompts) for name in _rotated_arms(number)}
        )
    return measured


def measure(config: Config, plan: Plan, out: Path) -> Results:
    """Runs the benchmark and returns its results.

    `out/bench.json` is rewritten after each iteration and each batch size.
    """
    share = math.ceil(config.data.prompts_per_step / config.engine.count)  # of one engine
    config = with_overrides(config, data={"prompts_per_step": share})
    task, out = Task.load(config), out.resolve()
    with claimed(out):
        return _measure(config, task, plan, out)


def _measure(config: Config, task: Task, plan: Plan, out: Path) -> Results:
    silence_transformers()
    for_draft, for_policy, unseen = _split(task.prompts)
    draft = local_folder(config.draft.path, DRAFT_FILES) if config.draft.path else out / "draft"
    if not (config.draft.path or config.draft.starts_untrained):
        train_draft(config, draft, prompts=for_draft, saved=None, start=None)
        config = with_overrides(config, draft={"path": str(draft)})
    learner, key = Learner(config, for_policy), admin_key(config, launching=True)
    episodes = config.data.prompts_per_step * config.rollout.samples_per_prompt
    results = Results(
        concurrency=min(episodes, config.rollout.episodes_per_engine),
        draft_steps=config.engine.draft_steps,
        is_untrained=config.draft.starts_untrained,
    )
    if results.is_untrained:
        untrained_draft(kind_to_train(config.draft.kind), config, learner.policy).save(draft)
    seen = replace(task, prompts=for_draft)

    def time_rollouts(engines: Mapping[str, EngineClient]) -> None:
        for size in plan.batch_sizes:
            note(f"Batch {size}")
            _warm_up(engines, config, seen, size)
            measured = _sweep(engines, config, replace(task, prompts=unseen), size, plan.rounds)
            results.rollouts[size] = measured
            decode_stats = run_sync(engines[ONLINE].handshake()).decode_stats
            results.step_speedups = decode_stats.speedups if decode_stats else {}
            results.save(out)

    def time_iterations(engines: Mapping[str, EngineClient]) -> None:
        if not plan.iterations:
            return
        _warm_up(engines, config, seen, results.concurrency)
        urls = {name: engine.url for name, engine in engines.items()}
        with open_arms(config, learner.policy, task, draft, urls, out) as arms:
            for number in range(plan.iterations):
                note(f"Iteration {number + 1} of {plan.iterations}")
                results.iterations.append(_iterate(arms, learner, number))
                results.save(out)

    phases = [time_iterations, time_rollouts]
    if results.is_untrained:  # its rollouts are timed as a run's first iteration would find it
        phases.reverse()
    note(f"Starting three engines. Their output goes to {out}.")
    with (
        variables_set({ADMIN_KEY_VARIABLE: key} if key else {}),
        start_engines(config, draft, key, out) as urls,
    ):
        for phase in phases:
            phase({name: EngineClient(url, key) for name, url in urls.items()})
    return results
