"""Turns prompts into scored episodes, on any number of engines."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rollout.agent_loop import AgentLoop, AgentLoopConfig, OnGroup, Reward, RolloutRequest
from rollout.errors import TaskError, first_error_alone
from rollout.prompts import Prompt
from rollout.settings import RolloutSettings
from rollout.trajectory import Trajectory
from rollout.workers import Workers
from sglang_bridge.client import distinct_urls, resolve_admin_key

_log = logging.getLogger(__name__)


class RolloutManager:
    def __init__(
        self,
        model: str | Path,
        settings: RolloutSettings | None = None,
        *,
        reward: Reward | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        admin_key: str | None = None,
    ) -> None:
        self._settings = settings or RolloutSettings()
        key = resolve_admin_key(admin_key)
        config = AgentLoopConfig(model, self._settings, list(tools), reward, key)
        self._agent_loop = AgentLoop(config)  # with workers too, so that bad input is refused here
        self._workers = Workers(config) if self._settings.workers else None

    async def stream(
        self,
        urls: Sequence[str],
        prompts: Sequence[Prompt],
        on_group: OnGroup,
        *,
        samples_per_prompt: int | None = None,
        weight_version: str | None = None,
    ) -> None:
        """Calls `on_group(index, episodes)` once for each prompt, as its group finishes.

        `urls` are engines or routers. With `weight_version`, a reply from other weights is a fault.
        """
        try:
            urls = distinct_urls(urls)
        except ValueError as error:
            raise TaskError(str(error)) from None
        samples = samples_per_prompt or self._settings.samples_per_prompt
        request = RolloutRequest(urls, samples, weight_version, self._settings.episodes_per_engine)
        if prompts:
            with first_error_alone():
                await (self._workers or self._agent_loop).run_all(
                    request, list(enumerate(prompts)), on_group
                )

    async def rollout(
        self,
        urls: Sequence[str],
        prompts: Sequence[Prompt],
        *,
        samples_per_prompt: int | None = None,
        weight_version: str | None = None,
        on_group: OnGroup = lambda index, group: None,
    ) -> list[list[Trajectory]]:
        """A group of episodes per prompt. Those that failed are labelled; if all did, it raises."""
        groups: list[list[Trajectory]] = [[] for _ in prompts]

        def keep(index: int, group: list[Trajectory]) -> None:
            groups[index] = group
            on_group(index, group)

        await self.stream(
            urls,
            prompts,
            keep,
            samples_per_prompt=samples_per_prompt,
            weight_version=weight_version,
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
