"""Turns prompts into scored episodes, on any number of engines."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rollout.agent_loop import AgentLoopConfig
from rollout.data.prompt_files import Prompts, RowKeys
from rollout.environment import Agent, EnvironmentFactory
from rollout.errors import TaskError, first_error_alone
from rollout.rewards import GroupReward, Reward
from rollout.runner import EpisodeRunner, OnGroup, RolloutRequest
from rollout.seeds import derived_seed, random_seed
from rollout.settings import RolloutSettings
from rollout.task_checks import check_functions
from rollout.trajectory import Trajectory
from rollout.workers import Workers
from sglang_bridge.client import distinct_urls, resolve_admin_key
from sglang_bridge.exactness import require_exact_engines

_log = logging.getLogger(__name__)


def _versions_from(first: str | None, max_staleness: int) -> list[str] | None:
    """Returns the weight versions that a rollout which begins under `first` may meet."""
    if first is None:
        return None
    if not first.isdecimal():
        return [first]
    return [first, *(str(int(first) + age) for age in range(1, max_staleness + 1))]


def _group_seeds(seed: int | Sequence[int] | None, count: int) -> Sequence[int]:
    if isinstance(seed, Sequence):
        if len(seed) != count:
            raise TaskError(f"There are {len(seed)} seeds for {count} prompts. Give one for each.")
        return seed
    seed = random_seed() if seed is None else seed
    return [derived_seed(seed, index) for index in range(count)]


class RolloutManager:
    """Runs and scores groups of episodes on running SGLang engines.

    Args:
        model: The policy's folder, or its hub name with an optional `@revision`. Only its tokenizer
            and configs are read.
        settings: The settings for sampling, tools and limits. None uses the defaults.
        reward: A sync or async function from a finished `Trajectory` to a finite number, or to a
            dict with the key `reward` and named scores. Without one, the environment scores it.
        tools: Typed functions with docstrings, sync or async, that the model may call.
        admin_key: The engines' admin key. By default it is read from `SPECROLL_ADMIN_KEY`.
        environment: A class or function that makes a new `Environment` for each episode.
        group_reward: A function from a group's episodes that did not fail to their final rewards.
        agent: A function of a prompt and a base URL, which plays an episode with an OpenAI client.
        check_engines: Whether to refuse engines whose speculation changes what they sample.

    Raises:
        TaskError: The tokenizer, the chat template or a tool cannot be used, or the tools and the
            reward cannot be pickled for Ray workers.
    """

    def __init__(
        self,
        model: str | Path,
        settings: RolloutSettings | None = None,
        *,
        reward: Reward | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        admin_key: str | None = None,
        environment: EnvironmentFactory | None = None,
        group_reward: GroupReward | None = None,
        agent: Agent | None = None,
        check_engines: bool = True,
    ) -> None:
        self._settings = settings or RolloutSettings()
        self._admin_key = key = resolve_admin_key(admin_key)
        self._check_engines = check_engines
        if environment is not None and not callable(environment):
            raise TaskError("Each episode needs a new `environment`, so give its class.")
        check_functions(reward, environment, group_reward, agent)
        config = AgentLoopConfig(
            model, self._settings, list(tools), environment, reward, group_reward, key, agent=agent
        )
        self._runner = EpisodeRunner(config)  # with workers too, so that bad input is refused here
        self._workers = Workers(config) if self._settings.workers else None

    async def stream(
        self,
        urls: Sequence[str],
        prompts: Prompts,
        on_group: OnGroup,
        *,
        samples_per_prompt: int | None = None,
        weight_version: str | None = None,
        seed: int | Sequence[int] | None = None,
    ) -> None:
        """Runs a group of episodes for each prompt, and passes on each group as it finishes.

        No group is kept. An episode that fails has the status `FAILED` and an `error`, and the
        others go on.

        Args:
            urls: The URLs of engines or routers.
            prompts: Texts, `Prompt`s, rows or a dict of columns.
            on_group: Called once for each prompt, with its index and its episodes.
            samples_per_prompt: The size of a group, in place of the one in the settings.
            weight_version: The version that every reply must have, or the first of
                `max_staleness + 1` numbered ones. Another counts as an engine failure.
            seed: What the episodes' seeds are derived from: one number, or one for each prompt.
                By default it is random.

        Raises:
            TaskError: `urls` is empty or holds an invalid URL, or the prompts cannot be read.
            EngineError: A router has no workers, or separates prefill from decode. Or an engine's
                acceptance is lossy or simulated.
            RolloutError: Ray workers cannot run, or a reward failed and `on_reward_error` is
                `raise`. The groups that had begun by then are finished and passed on first.
        """
        urls = distinct_urls(urls, TaskError)
        samples = samples_per_prompt or self._settings.samples_per_prompt
        versions = _versions_from(weight_version, self._settings.max_staleness)
        if not (given := RowKeys().given(prompts)):
            return
        seeds = _group_seeds(seed, len(given))
        request = RolloutRequest(urls, samples, versions, self._settings.episodes_per_engine, seeds)
        if self._check_engines:
            await require_exact_engines(urls, self._admin_key)
        runner = self._workers or self._runner
        with first_error_alone():
            fatal = await runner.run_groups(request, list(enumerate(given)), on_group)
        if fatal:
            raise fatal

    async def rollout(
        self,
        urls: Sequence[str],
        prompts: Prompts,
        *,
        samples_per_prompt: int | None = None,
        weight_version: str | None = None,
        seed: int | Sequence[int] | None = None,
        on_group: OnGroup = lambda index, group: None,
    ) -> list[list[Trajectory]]:
        """Does what `stream` does, with the same arguments and errors, and returns all groups.

        Returns:
            The groups, in the order of `prompts`. An episode that failed is kept, with the status
            `FAILED` and an `error`.

        Raises:
            Exception: Every episode failed. The first one's `error` is raised, which is an
                `EngineError`, a `RolloutError` or a `TaskError`.
        """
        given = RowKeys().given(prompts)
        groups: list[list[Trajectory]] = [[] for _ in given]

        def keep(index: int, group: list[Trajectory]) -> None:
            groups[index] = group
            on_group(index, group)

        await self.stream(
            urls,
            given,
            keep,
            samples_per_prompt=samples_per_prompt,
            weight_version=weight_version,
            seed=seed,
        )
        episodes = [episode for group in groups for episode in group]
        if errors := [episode.error for episode in episodes if episode.error]:
            if len(errors) == len(episodes):
                raise errors[0]
            _log.warning(
                "%d of %d episodes failed. First: %s", len(errors), len(episodes), errors[0]
            )
        return groups

    def close(self) -> None:
        """Ends the Ray workers, if there are any."""
        if self._workers:
            self._workers.close()
