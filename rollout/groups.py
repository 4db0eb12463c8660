"""Runs and scores the groups of one rollout in this process."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from rollout.agent_loop import AgentLoop
from rollout.data.prompts import Prompt
from rollout.engine_pool import EngineLease, open_pool
from rollout.errors import RewardError
from rollout.rewards import Scorer
from rollout.sampler import SamplingOptions
from rollout.slots import CallSlots, Slot, Slots
from rollout.trajectory import Trajectory

OnGroup = Callable[[int, list[Trajectory]], object]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutRequest:
    """The options of one rollout that apply to all of its prompts."""

    urls: Sequence[str]
    samples: int
    """The number of episodes per prompt."""
    weight_versions: Collection[str] | None
    """The versions that a reply may have, or None to accept any."""
    episodes_per_engine: int


async def run_groups(
    loop: AgentLoop,
    request: RolloutRequest,
    prompts: Iterable[tuple[int, Prompt]],
    on_group: OnGroup,
) -> None:
    """Runs and scores a group for each indexed prompt, and passes it to `on_group`.

    After a reward's error that is to be raised, it only finishes the groups that have begun.
    """
    config, settings = loop.config, loop.config.settings
    tool_slots, scorer = CallSlots.for_tools(settings), Scorer(settings)
    options = SamplingOptions.of(settings, request.weight_versions)
    pending: dict[int, int] = {}
    is_ending = False

    async def run(
        index: int, group: list[Trajectory], episode: Trajectory, lease: EngineLease, slot: Slot
    ) -> None:
        nonlocal is_ending
        async with loop.opened(episode) as opened:
            if opened:
                await loop.run_episode(opened, lease, tool_slots, options)
                if not config.environment:  # which may hold a sandbox until it is closed
                    slot.release()
                await scorer.score(episode, config.reward or opened.environment.reward)
        slot.release()
        pending[index] -= 1
        if is_last := not pending[index]:
            del pending[index]
            await scorer.score_group(group, config.group_reward)
        error = next((e.error for e in group if isinstance(e.error, RewardError)), None)
        if error and settings.on_reward_error == "raise" and not is_ending:
            is_ending = True
            _log.warning(
                "A reward or a step failed, so the rollout ends with the groups under way."
            )
        if is_last:
            on_group(index, group)

    keys = (config.admin_key, config.api_key)
    engines = open_pool(request.urls, keys, settings.request_timeout_s, settings.retries)
    async with engines as pool, asyncio.TaskGroup() as tasks:
        fleet = frozenset(engine.client.url for engine in pool.engines)
        slots = Slots.shared(fleet, request.episodes_per_engine * len(pool.engines))
        # Rollouts begin their episodes in turn, since the oldest is the one that is waited for.
        turn = await Slots.shared(slots, 1).acquire()
        try:
            for index, prompt in prompts:
                if is_ending:
                    break
                group, pending[index] = loop.start(prompt, request.samples), request.samples
                used: list[EngineLease] = []
                for episode in group:
                    slot, lease = await slots.acquire(), EngineLease(pool, used, len(group))
                    task = tasks.create_task(run(index, group, episode, lease, slot))
                    task.add_done_callback(slot.release)  # it may be cancelled before it begins
                await asyncio.sleep(0)  # engines start while later prompts are tokenised
        finally:
            turn.release()
