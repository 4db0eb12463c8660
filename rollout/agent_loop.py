"""Plays one episode: samples each turn, and lets its tools or its environment respond."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from rollout.chat.chat_template import ChatTemplate
from rollout.chat.text_encoder import TooLongError
from rollout.data.copies import own_copy
from rollout.data.prompts import Message, Prompt
from rollout.engine_pool import EngineLease
from rollout.environment import (
    Agent,
    Environment,
    EnvironmentFactory,
    EnvironmentFailure,
    RunningEnvironment,
)
from rollout.errors import RewardError, TaskError
from rollout.grammar.calls import Call
from rollout.grammar.constraint import Grammars
from rollout.grammar.turn import TurnRules
from rollout.grammar.turn_forms import TurnForms
from rollout.rewards import GroupReward, Reward
from rollout.sampler import Sampler, SamplingOptions, no_room
from rollout.settings import RolloutSettings
from rollout.slots import CallSlots
from rollout.tools import Tool, ToolCall, make_tools, tools_for_prompt
from rollout.trajectory import Status, Trajectory
from sglang_bridge.client import resolve_api_key
from sglang_bridge.engine_status import ServerInfo
from sglang_bridge.secrets import masked


@dataclass(frozen=True)
class AgentLoopConfig:
    """The inputs from which an `AgentLoop` is built. It is pickled for Ray workers."""

    model: str | Path
    settings: RolloutSettings
    tools: Sequence[Callable[..., Any]]
    environment: EnvironmentFactory | None = None
    reward: Reward | None = None
    group_reward: GroupReward | None = None
    admin_key: str | None = field(default=None, repr=False)
    api_key: str | None = field(default_factory=resolve_api_key, repr=False)
    agent: Agent | None = None
    is_scored_later: bool = False
    """Whether the caller can score an episode that comes back without a reward."""


@dataclass(frozen=True)
class OpenEpisode:
    """An episode whose environment has been reset, with the tools that it offers."""

    episode: Trajectory
    environment: RunningEnvironment
    tools: Mapping[str, Tool]
    rules: TurnRules
    opening: Sequence[Message] | None
    """The messages that `reset` returned, if any."""


class AgentLoop:
    """Plays the episodes of one model and one task."""

    def __init__(self, config: AgentLoopConfig) -> None:
        self.config = config
        self._settings = settings = config.settings
        self._tools = make_tools(config.tools)
        self.chat = ChatTemplate(config.model, settings.chat_template_kwargs, settings.markers)
        self.forms = TurnForms(self.chat, settings)
        self.grammars = Grammars(self.chat)
        self.sampler = Sampler(self.chat, self.grammars, settings)
        self._slots = CallSlots(
            "tool_concurrency", settings.tool_concurrency, settings.tool_timeout_s
        )
        self._rules = lru_cache(1024)(self._make_rules)
        self.require_tool_results = cache(self.chat.require_tool_results)
        self._is_fixed = not (config.environment or config.agent)
        """Whether a prompt alone says what an episode's first messages and tools are."""
        if self._tools and self._is_fixed:
            self._rules_for(self._tools)

    def _make_rules(self, definitions_json: str) -> TurnRules:
        tools = map(Tool, json.loads(definitions_json))
        return TurnRules(self.forms, self.grammars, {tool.name: tool for tool in tools})

    def _rules_for(self, tools: Mapping[str, Tool]) -> TurnRules:
        """Returns the turn rules, which all episodes with the same definitions share."""
        rules = self._rules(json.dumps([tool.definition for tool in tools.values()]))
        if any(tool.function for tool in tools.values()):
            self.require_tool_results()
        return rules

    def _tools_for(self, prompt: Prompt, own: Sequence[Callable[..., Any]] = ()) -> dict[str, Tool]:
        tools = make_tools(own, self._tools)
        return tools if prompt.tools is None else tools_for_prompt(tools, prompt.tools)

    def _observed(self, messages: Sequence[Message], limit: int) -> list[Message]:
        """Returns an environment's messages without secrets, or raises `TooLongError`."""
        self.chat.require_room(messages, limit)
        return [{**message, "content": masked(message["content"])} for message in messages]

    def _tokens(
        self, episode: Trajectory, rules: TurnRules, limit: int, opening: Sequence[Message] | None
    ) -> list[int]:
        """Returns the tokens of the episode's prompt, or none if it is far beyond `limit`.

        An `opening` replaces its messages. With no messages, the template was applied already.
        """
        with suppress(TooLongError):
            if opening:
                episode.messages = self._observed(opening, limit)
            if not episode.messages:
                return self.chat.encoder.encode(str(episode.prompt.content), limit)
            return self.chat.prompt(
                episode.messages,
                rules.definitions,
                preamble=self._settings.preamble,
                listing=rules.listing,
                is_observed=bool(opening),
                limit=limit,
            )
        return []

    def start(self, prompt: Prompt, samples: int) -> list[Trajectory]:
        """Returns `samples` new episodes for `prompt`, already failed if it cannot be used.

        Each has its own copy of the prompt. That is tokenised here, once for all of them, unless an
        environment or agent may change it, or it is so long that the engine's limit must be known.
        """
        copies = [own_copy(prompt) for _ in range(samples)]
        group = [Trajectory(own, [], messages=[*own.messages]) for own in copies]
        if self._is_fixed:
            try:
                rules = self._rules_for(self._tools_for(prompt))
                tokens = self._tokens(group[0], rules, limit=0, opening=None)
                for episode in group:
                    episode.tokens += tokens
            except TaskError as error:
                for episode in group:
                    episode.fail(error)
        return group

    async def open(self, episode: Trajectory, closing: AsyncExitStack) -> OpenEpisode:
        """Gives an episode a new environment, which `closing` closes even if this raises."""
        factory = self.config.environment or Environment
        environment = RunningEnvironment(factory, self._settings.environment_timeout_s)
        closing.push_async_callback(environment.close)
        opening = await environment.reset(episode.prompt)
        tools = self._tools_for(episode.prompt, environment.own.tools)
        return OpenEpisode(episode, environment, tools, self._rules_for(tools), opening)

    def _tokenise_prompt(self, opened: OpenEpisode, engine: ServerInfo) -> None:
        """Gives an episode its first tokens if it has none. Raises `TaskError` if too many."""
        episode, context = opened.episode, self.sampler.context(engine)
        if not episode.tokens:
            episode.tokens = self._tokens(episode, opened.rules, context, opened.opening)
        if not 0 < len(episode.tokens) < context:
            raise no_room(len(episode.tokens), context)

    async def check(self, prompt: Prompt, engine: ServerInfo) -> None:
        """Raises `TaskError` for whatever would fail this prompt's episodes on such an engine."""
        (episode,) = self.start(prompt, 1)
        if episode.error:
            raise episode.error
        async with AsyncExitStack() as closing:
            try:
                opened = await self.open(episode, closing)
            except (TaskError, EnvironmentFailure) as error:
                raise TaskError(masked(str(error))) from None
        self._tokenise_prompt(opened, engine)
        opened.rules.compile_all(engine, self.chat.reasoning_after(episode.tokens))

    async def _call(self, tools: Mapping[str, Tool], call: Call | None) -> ToolCall:
        if call is None:
            return ToolCall(result="Error: the call is malformed")
        name, arguments, _ = call
        if name not in tools:  # the model skipped the reasoning that a parser waits for
            return ToolCall(name, arguments, f"Error: the tools are {', '.join(tools)}")
        async with self._slots:
            return await tools[name].call(
                arguments, self._settings.tool_timeout_s, self._settings.max_tool_output_chars
            )

    async def _calls(
        self, tools: Mapping[str, Tool], calls: Sequence[Call | None]
    ) -> list[ToolCall]:
        """Runs a turn's calls in order. Only adjacent ones to `concurrent_tools` run at once."""
        done: list[ToolCall] = []
        names = self._settings.concurrent_tools
        for is_concurrent, adjacent in groupby(calls, lambda call: call and call[0] in names):
            if is_concurrent:
                done += await asyncio.gather(*(self._call(tools, one) for one in adjacent))
            else:
                done += [await self._call(tools, one) for one in adjacent]
        return done

    async def _tool_turn(
        self, opened: OpenEpisode, calls: Sequence[Call | None], room: int
    ) -> tuple[list[Message], list[int]] | None:
        """Runs a turn's calls. It returns their messages and tokens, unless the episode is over."""
        episode = opened.episode
        done = await self._calls(opened.tools, calls)
        episode.tool_calls += done
        if opened.environment.own.done or any(call.result is None for call in done):
            return None  # or nothing implements a tool
        results = [(call.name or "", call.result or "") for call in done]
        ids = [call.id if call else None for call in calls]
        definitions, after = opened.rules.definitions, episode.tokens[-1]
        tokens = self.chat.tool_results(results, definitions, after=after, ids=ids, limit=room)
        return [{"role": "tool", "name": name, "content": text} for name, text in results], tokens

    async def _user_turn(
        self, opened: OpenEpisode, room: int
    ) -> tuple[list[Message], list[int]] | None:
        """Returns the environment's next messages and their tokens, unless the episode is over."""
        episode, environment = opened.episode, opened.environment
        messages = await environment.step(episode)
        if not messages or environment.own.done:
            return None
        messages = self._observed(messages, room)
        definitions, after = opened.rules.definitions, episode.tokens[-1]
        return messages, self.chat.next_messages(messages, definitions, after=after, limit=room)

    async def _respond(self, opened: OpenEpisode, calls: Sequence[Call | None], room: int) -> bool:
        """Appends the response to a turn, and returns whether the episode goes on.

        An error here may follow from what the model wrote. Leaving out just those episodes would
        skew the rewards, so it counts as a broken reward.
        """
        episode, started = opened.episode, time.monotonic()
        try:
            if calls:
                response = await self._tool_turn(opened, calls, room)
            else:
                response = await self._user_turn(opened, room)
        except TooLongError:
            return False
        except (EnvironmentFailure, TaskError) as error:
            message = f"{error} The answer was {masked(episode.answer, 200)!r}."
            if self._settings.on_reward_error == "raise":
                message += (
                    " Handle that in the environment, so that the episode gets a reward, or set "
                    "rollout.on_reward_error: fail-episode to go on without such episodes."
                )
            raise RewardError(message) from error.__cause__
        finally:
            episode.tool_s += time.monotonic() - started
        if response is None:
            episode.status = Status.COMPLETED
            return False
        messages, tokens = response
        if len(tokens) >= room or len(episode.turns) >= self._settings.max_turns:
            return False
        episode.messages += messages
        episode.add_given(tokens)
        return True

    async def take_turn(
        self,
        episode: Trajectory,
        rules: TurnRules,
        lease: EngineLease,
        options: SamplingOptions,
        choice: str | None = None,
    ) -> list[Call | None] | None:
        """Samples the model's next turn, appends it to `episode`, and returns its calls.

        It returns None if the turn did not finish, for lack of tokens or because it was stopped.
        `choice` takes the place of the tool choice that the settings give this turn.
        """
        state = rules.turn_state(len(episode.turns), episode.tokens)
        state = replace(state, choice=choice or state.choice)
        turn = await self.sampler.turn(lease, episode, rules, state, options)
        if not (turn and turn.tokens):
            return None
        episode.add_sampled(turn)
        is_finished = self.sampler.is_finished(turn.tokens, options)
        text = self.chat.text_of_turn(turn.tokens, is_finished=is_finished)
        episode.messages.append({"role": "assistant", "content": text})
        episode.answer, calls = rules.read(state, text)
        had_to_call = bool(calls) or state.choice not in ("auto", "none")
        stopped_in_a_call = None in calls and turn.tokens[-1] not in self.chat.stop_tokens
        if stopped_in_a_call or not is_finished:
            calls = []
        if had_to_call and not calls:
            episode.tool_calls.append(ToolCall())
        return calls if is_finished else None

    async def play(self, opened: OpenEpisode, lease: EngineLease, options: SamplingOptions) -> None:
        """Alternates the model and its environment until the episode ends or is told to stop."""
        episode = opened.episode
        if not episode.tokens:
            self._tokenise_prompt(opened, await lease.server_info())
        while True:
            calls = await self.take_turn(episode, opened.rules, lease, options)
            if calls is None:
                return
            room = self.sampler.remaining_tokens(episode, options, await lease.server_info())
            if not await self._respond(opened, calls, room):
                return
