"""Runs episodes on engines: sample a turn, audit it, call its tools, go on."""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollout import hermes
from rollout.chat import Chat
from rollout.errors import RolloutError, TaskError
from rollout.grammar import Grammars
from rollout.prompts import Prompt
from rollout.settings import RolloutSettings
from rollout.tools import make_tools
from rollout.trajectory import Status, ToolCall, Trajectory
from sglang_bridge.client import EngineClient, Generation

Reward = Callable[[Trajectory], float]

_EPISODES_PER_ENGINE = 256


class RolloutManager:
    def __init__(
        self,
        model: str | Path,
        settings: RolloutSettings,
        *,
        reward: Reward,
        tools: Iterable[Callable[..., Any]] = (),
    ) -> None:
        self._settings = settings
        self._reward = reward
        self._tools = make_tools(tools)
        if settings.tool_choice == "required" and not self._tools:
            raise TaskError("tool_choice is `required`, but there are no tools. Give one.")
        self._chat = Chat(model, [tool.definition for tool in self._tools.values()])
        self._grammars = Grammars(self._chat)
        self._tags = {
            choice: hermes.structural_tag(self._tools.values(), choice, settings)
            for choice in (("auto", "required", "none") if self._tools else ())
        }

    async def rollout(
        self,
        urls: Sequence[str],
        prompts: Sequence[Prompt],
        *,
        samples_per_prompt: int | None = None,
        on_episode: Callable[[], object] = lambda: None,
    ) -> list[list[Trajectory]]:
        """A group of episodes per prompt. A group stays on one engine, which caches its prompt."""
        slots = asyncio.Semaphore(_EPISODES_PER_ENGINE * len(urls))
        samples = samples_per_prompt or self._settings.samples_per_prompt

        async def run(episode: Trajectory) -> None:
            async with slots:
                await self._play(episode)
            episode.reward = self._score(episode)
            on_episode()

        groups = []
        for index, prompt in enumerate(prompts):
            tokens = self._chat.prompt([*self._settings.preamble, *prompt.messages])
            url = urls[index % len(urls)]
            groups.append([Trajectory(prompt, url, list(tokens)) for _ in range(samples)])
        try:
            async with asyncio.TaskGroup() as tasks:
                for group in groups:
                    for episode in group:
                        tasks.create_task(run(episode))
        except ExceptionGroup as failures:
            first = failures.exceptions[0]
            raise first from first.__cause__
        return groups

    def _choice(self, turn: int) -> str:
        wanted = self._settings.tool_choice
        if not self._tools or wanted == "none" or turn == self._settings.max_turns - 1:
            return "none"
        return wanted if turn == 0 else "auto"

    def _room(self, episode: Trajectory) -> int:
        return self._settings.max_response_tokens - episode.response_length

    async def _sample(self, episode: Trajectory, structural_tag: str | None) -> Generation:
        turn = await EngineClient(episode.engine).generate(
            episode.tokens,
            temperature=self._settings.temperature,
            max_new_tokens=self._room(episode),
            structural_tag=structural_tag,
        )
        # A verify step can emit tokens beyond the stop.
        stops = (i + 1 for i, token in enumerate(turn.tokens) if token in self._chat.stop_tokens)
        end = next(stops, None)
        return replace(turn, tokens=turn.tokens[:end], log_probs=turn.log_probs[:end])

    async def _call(self, call: tuple[str, Any] | None) -> ToolCall:
        if call is None:
            return ToolCall(result="Error: the call is not valid JSON")
        name, arguments = call
        return await self._tools[name].call(arguments)  # the audit has vouched for the name

    async def _play(self, episode: Trajectory) -> None:
        for number in range(self._settings.max_turns):
            choice = self._choice(number)
            tag = self._tags.get(choice)
            turn = await self._sample(episode, tag)
            episode.add_sampled(turn, tag, self._grammars.replay(tag, turn.tokens))
            finished = turn.tokens[-1] in self._chat.stop_tokens
            episode.answer = self._chat.decode(turn.tokens[:-1] if finished else turn.tokens)
            calls = hermes.parse_calls(episode.answer) if choice != "none" else []
            if not finished:
                if calls or choice == "required":
                    episode.tool_calls.append(ToolCall())
                break
            if not calls:
                episode.status = Status.COMPLETED
                break
            made = await asyncio.gather(*map(self._call, calls))
            episode.tool_calls += made
            results = [call.result or "" for call in made]
            given = self._chat.tool_results(results, turn.tokens[-1])
            if len(given) >= self._room(episode):
                break
            episode.add_given(given)
        episode.response = self._chat.decode(episode.tokens[-episode.response_length :])

    def _score(self, episode: Trajectory) -> float:
        try:
            reward = float(self._reward(episode))
        except Exception as error:
            raise RolloutError(
                f"The reward function must return a number, but failed with {error!r} on the "
                f"answer {episode.answer!r:.200}."
            ) from error
        if not math.isfinite(reward):
            raise RolloutError(f"The reward function must return a finite number, not {reward}.")
        return reward
