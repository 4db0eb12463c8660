"""Runs episodes in this process, from their environment's reset to their reward."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from rollout.agent_loop import AgentLoop, AgentLoopConfig
from rollout.data.prompts import Prompt
from rollout.endpoint.episode import AgentEpisode
from rollout.endpoint.turns import Endpoint
from rollout.engine_pool import Connections, EngineLease
from rollout.environment import EnvironmentFailure, overridden
from rollout.errors import ConstraintError, RewardError, TaskError
from rollout.rewards import Scorer
from rollout.sampler import SamplingOptions
from rollout.seeds import derived_seed
from rollout.settings import RolloutSettings
from rollout.slots import Slot, Slots
from rollout.trajectory import Trajectory
from sglang_bridge.errors import EngineError

OnGroup = Callable[[int, list[Trajectory]], object]

_EPISODE_ERRORS = (EngineError, ConstraintError, TaskError, EnvironmentFailure, RewardError)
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
    seeds: Sequence[int]
    """The seed of each prompt's group, at the prompt's index."""


@dataclass
class _Rollout:
    """What the episodes of one rollout share while they run."""

    options: SamplingOptions
    on_group: OnGroup
    error: RewardError | None = None


@dataclass
class _Group:
    index: int
    episodes: list[Trajectory]
    ended: int = 0


def fatal_error(episodes: Iterable[Trajectory], settings: RolloutSettings) -> RewardError | None:
    """Returns the first error of a reward or a step, if that is to end the rollout."""
    errors = (episode.error for episode in episodes if isinstance(episode.error, RewardError))
    return next(errors, None) if settings.on_reward_error == "raise" else None


class EpisodeRunner:
    """Runs one task's episodes: singly for slime, and in groups for a `RolloutManager`."""

    def __init__(self, config: AgentLoopConfig) -> None:
        self.loop = AgentLoop(config)
        self._config, self._settings = config, config.settings
        self._scorer = Scorer(config.settings)
        self._endpoint = Endpoint(self.loop) if config.agent else None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connections]:
        """Yields connections for the running event loop, which closes any that are dropped."""
        connections = Connections(self._settings, self._config.admin_key, self._config.api_key)
        async with connections.session:
            yield connections

    async def run(
        self,
        episode: Trajectory,
        lease: EngineLease,
        options: SamplingOptions,
        slot: Slot | None = None,
    ) -> None:
        """Plays or resumes an episode in place, and scores it unless it was told to stop.

        An error of an engine, a grammar or the task marks the episode as failed, and is not raised.
        """
        if episode.error:
            return
        outcome, reward = None, self._config.reward
        async with AsyncExitStack() as closing:
            try:
                if self._endpoint:
                    outcome = await AgentEpisode(self._endpoint, episode, lease, options).play()
                else:
                    opened = await self.loop.open(episode, closing)
                    reward = reward or overridden(opened.environment.own, "reward")
                    await self.loop.play(opened, lease, options)
            except _EPISODE_ERRORS as error:
                episode.fail(error)
            finally:
                lease.release()
            for one in episode.sequences:
                one.response = self.loop.chat.decode(one.tokens[len(one.prompt_tokens) :])
            if slot and not self._config.environment:  # which may hold a sandbox until it is closed
                slot.release()
            if not (episode.error or episode.unfinished):
                await self._scorer.score(episode, reward, outcome)

    async def _run_member(
        self, rollout: _Rollout, group: _Group, episode: Trajectory, lease: EngineLease, slot: Slot
    ) -> None:
        """Runs one episode of a group. The last to end scores the group, and passes it on."""
        await self.run(episode, lease, rollout.options, slot)
        slot.release()
        group.ended += 1
        is_last = group.ended == len(group.episodes)
        if is_last:
            await self._scorer.score_group(group.episodes, self._config.group_reward)
        error = fatal_error(group.episodes, self._settings)
        if error and not rollout.error:
            rollout.error = error
            _log.warning(
                "A reward or a step failed, so the rollout ends with the groups under way."
            )
        if is_last:
            for member in group.episodes:
                member.group = group.index
                member.share_outcome()
            rollout.on_group(group.index, group.episodes)

    async def run_groups(
        self, request: RolloutRequest, prompts: Iterable[tuple[int, Prompt]], on_group: OnGroup
    ) -> RewardError | None:
        """Runs and scores a group for each indexed prompt, and passes it to `on_group`.

        After a `fatal_error`, it only finishes the groups that have begun, and returns that error.
        """
        rollout = _Rollout(SamplingOptions.of(self._settings, request.weight_versions), on_group)
        async with self.connect() as connections:
            pool = await connections.pool(request.urls)
            fleet = frozenset(engine.client.url for engine in pool.engines)
            slots = Slots.shared(fleet, request.episodes_per_engine * len(pool.engines))
            async with asyncio.TaskGroup() as tasks, AsyncExitStack() as beginning:
                # Rollouts begin their episodes in turn, since the oldest is the one waited for.
                turn = await Slots.shared(slots, 1).acquire()
                beginning.callback(turn.release)
                for index, prompt in prompts:
                    if rollout.error:
                        break
                    group = _Group(index, self.loop.start(prompt, request.samples))
                    peers: list[EngineLease] = []
                    for sample, episode in enumerate(group.episodes):
                        episode.seed = derived_seed(request.seeds[index], sample)
                        slot = await slots.acquire()
                        lease = EngineLease(pool, peers, request.samples)
                        member = self._run_member(rollout, group, episode, lease, slot)
                        # It may be cancelled before it begins.
                        tasks.create_task(member).add_done_callback(slot.release)
                    await asyncio.sleep(0)  # engines start while later prompts are tokenised
        return rollout.error
