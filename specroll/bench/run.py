"""Runs the benchmark. The arms take turns, so that a change in machine speed affects all alike."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from unittest import mock

from rollout import Prompt, RolloutManager
from rollout.metrics import counts_by_engine
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import ADMIN_KEY_VARIABLE
from specroll.asyncio_utils import run_sync
from specroll.bench.arms import ARMS, FROZEN, ONLINE, Arm, open_arms, with_overrides
from specroll.bench.results import Results, Rollout
from specroll.config import Config
from specroll.console import note, silence_transformers
from specroll.draft_tools.train import train_draft
from specroll.grpo import Learner, shuffled_forever
from specroll.hub import DRAFT_FILES, local_folder
from specroll.session.engines import admin_key
from specroll.storage.run_dir import check_unused
from specroll.task import Task

_MIN_EPISODES = 8


@dataclass(frozen=True)
class Plan:
    """What to measure: the batch sizes, the rounds at each, and the number of whole iterations."""

    batch_sizes: Sequence[int]
    rounds: int
    iterations: int


def _rotated_arms(number: int) -> list[str]:
    return [ARMS[(number + place) % len(ARMS)] for place in range(len(ARMS))]


def _iterate(arms: Mapping[str, Arm], learner: Learner, number: int) -> dict[str, dict[str, float]]:
    """Runs one iteration on each arm, and returns the seconds by arm and phase.

    Each arm runs its own forward and backward passes. Only the last arm's gradients update the
    policy that they share.
    """
    seconds: dict[str, Counter[str]] = {name: Counter() for name in arms}

    @contextmanager
    def timing(phase: str, *names: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        for name in names:
            seconds[name].update({phase: time.perf_counter() - started})

    prompts = learner.next_prompts()
    for name in _rotated_arms(number):
        learner.policy.zero_grad()
        with timing("rollout", name):
            batch = arms[name].rollout(prompts)
        with timing("train", name), nullcontext() if name == FROZEN else arms[name].capture(batch):
            learner.backward(batch)
            float(next(learner.policy.parameters()).flatten()[0].detach())  # waits for a GPU
    with timing("train", *arms):
        learner.step()
    for name in _rotated_arms(number):
        with timing("upkeep", name):
            arms[name].sync()
    return {name: dict(phases) for name, phases in seconds.items()}


def _roll_out(manager: RolloutManager, arm: Arm, prompts: Sequence[Prompt]) -> Rollout:
    started = time.perf_counter()
    groups = run_sync(manager.rollout(arm.engines, prompts))
    seconds, episodes = time.perf_counter() - started, [e for group in groups for e in group]
    counts = AcceptCounts.total(counts_by_engine(episodes).values())
    return Rollout(
        tokens=sum(sum(episode.loss_mask) for episode in episodes),
        seconds=seconds,
        verify_steps=counts.verify_steps,
        accepted=counts.accepted,
    )


def _sweep(
    arms: Mapping[str, Arm], config: Config, task: Task, size: int, rounds: int
) -> list[dict[str, Rollout]]:
    """Warms each arm up at one batch size, and then times `rounds` rollouts of each."""
    settings = with_overrides(config, rollout={"episodes_per_engine": size, "workers": 0}).rollout
    manager = RolloutManager(local_folder(config.model_name), settings, tools=task.tools)
    order = shuffled_forever(task.prompts, config.seed + size)
    count = math.ceil(max(size, _MIN_EPISODES) / settings.samples_per_prompt)
    warm_up = list(islice(order, count))
    for arm in arms.values():
        _roll_out(manager, arm, warm_up)
    measured = []
    for number in range(rounds):
        prompts = list(islice(order, count))
        measured.append(
            {name: _roll_out(manager, arms[name], prompts) for name in _rotated_arms(number)}
        )
    return measured


def measure(config: Config, plan: Plan, out: Path) -> Results:
    """Runs the benchmark and returns its results.

    `out/bench.json` is rewritten after each iteration and each batch size.
    """
    share = math.ceil(config.data.prompts_per_step / config.engine.count)  # of one engine
    config = with_overrides(config, data={"prompts_per_step": share})
    task, out = Task.load(config), out.resolve()
    check_unused(out)
    silence_transformers()
    if config.draft.path:
        draft = local_folder(config.draft.path, DRAFT_FILES)
    else:
        train_draft(config, draft := out / "draft", prompts=None, saved=None, start=None)
    learner, key = Learner(config, task.prompts), admin_key(config, launching=True)
    out.mkdir(parents=True, exist_ok=True)
    episodes = config.data.prompts_per_step * config.rollout.samples_per_prompt
    results = Results(
        concurrency=min(episodes, config.rollout.episodes_per_engine),
        draft_steps=config.engine.draft_steps,
    )
    note(f"Starting three engines. Their output goes to {out}.")
    with (
        mock.patch.dict(os.environ, {ADMIN_KEY_VARIABLE: key} if key else {}),
        open_arms(config, learner.policy, task, draft, key, out) as arms,
    ):
        note("Warming up")
        _iterate(arms, learner, number=0)
        for number in range(plan.iterations):
            note(f"Iteration {number + 1} of {plan.iterations}")
            results.iterations.append(_iterate(arms, learner, number))
            results.save(out)
        for size in plan.batch_sizes:
            note(f"Batch {size}")
            results.rollouts[size] = _sweep(arms, config, task, size, plan.rounds)
            decode_stats = run_sync(EngineClient(arms[ONLINE].engines[0], key).handshake()).pace
            results.step_speedups = decode_stats.speedups if decode_stats else {}
            results.save(out)
    return results
