"""Runs episodes in this process: samples each turn, calls its tools, and scores the result."""

import asyncio
import inspect
import json
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from rollout.chat_template import ChatTemplate
from rollout.engine_pool import EngineLease, open_pool
from rollout.errors import ConstraintError, RolloutError, TaskError, as_ordinary_errors
from rollout.grammar.call_formats import Call
from rollout.grammar.constraint import Grammars
from rollout.grammar.turn import TurnRules
from rollout.prompts import Prompt
from rollout.sampler import Sampler, SamplingOptions
from rollout.settings import RolloutSettings
from rollout.tools import ToolCall, make_tools, tools_for_prompt
from rollout.trajectory import Status, Trajectory
from sglang_bridge.errors import EngineError

Reward = Callable[[Trajectory], float | Awaitable[float]]
OnGroup = Callable[[int, list[Trajectory]], object]


@dataclass(frozen=True)
class AgentLoopConfig:
    """The inputs from which an `AgentLoop` is built. It is pickled for Ray workers."""

    model: str | Path
    settings: RolloutSettings
    tools: Sequence[Callable[..., Any]]
    reward: Reward | None
    admin_key: str | None


@dataclass(frozen=True)
class RolloutRequest:
    """The options of one rollout that apply to all of its prompts."""

    urls: Sequence[str]
    samples: int
    """The number of episodes per prompt."""
    weight_version: str | None
    """The version that every reply must have, or None to accept any."""
    episodes_per_engine: int


class AgentLoop:
    """Runs episodes for one model, one set of tools and one reward function."""

    def __init__(self, config: AgentLoopConfig) -> None:
        self._config = config
        self._settings = settings = config.settings
        self._tools = make_tools(config.tools)
        self.chat = ChatTemplate(config.model, settings.chat_template_kwargs)
        self.grammars = Grammars(self.chat)
        self._sampler = Sampler(self.chat, self.grammars, settings)
        self._rules = lru_cache(1024)(self._make_rules)
        # One thread: a slow reward doesn't stall requests, and needn't be thread-safe.
        self._reward_executor = ThreadPoolExecutor(1, "reward")
        if self._tools:  # otherwise each prompt may bring its own
            self._rules("null")

    def _make_rules(self, prompt_tools_json: str) -> TurnRules:
        prompt_tools = json.loads(prompt_tools_json)
        tools = self._tools if prompt_tools is None else tools_for_prompt(self._tools, prompt_tools)
        return TurnRules(self.chat, self.grammars, self._settings, tools)

    def rules_for(self, prompt: Prompt) -> TurnRules:
        """Returns the turn rules for the tools that `prompt` offers."""
        return self._rules(json.dumps(prompt.tools))

    async def _call(self, rules: TurnRules, call: Call, slots: asyncio.Semaphore) -> ToolCall:
        if call is None:
            return ToolCall(result="Error: the call is malformed")
        name, arguments = call
        if name not in rules.tools:  # the model skipped the reasoning that a parser waits for
            return ToolCall(name, arguments, f"Error: the tools are {', '.join(rules.tools)}")
        async with slots:
            return await rules.tools[name].call(
                arguments, self._settings.tool_timeout_s, self._settings.max_tool_output_chars
            )

    async def _run_turns(
        self,
        episode: Trajectory,
        lease: EngineLease,
        tool_slots: asyncio.Semaphore,
        options: SamplingOptions,
    ) -> None:
        """Alternates model turns and tool calls until the episode ends or is told to stop."""
        rules = self.rules_for(episode.prompt)
        for number in range(len(episode.turns), self._settings.max_turns):
            turn_state = rules.turn_state(number, episode.tokens)
            turn = await self._sampler.turn(
                lease, episode, partial(rules.constraint, turn_state), options
            )
            if not (turn and turn.tokens):
                return
            episode.add_sampled(turn)
            finished = self._sampler.is_finished(turn.tokens, options)
            text = self.chat.text_of_turn(turn.tokens, is_finished=finished)
            episode.answer, calls = rules.read(turn_state, text)
            stopped_in_a_call = None in calls and turn.tokens[-1] not in self.chat.stop_tokens
            if stopped_in_a_call or not (finished and calls):
                if calls or turn_state.choice not in ("auto", "none"):
                    episode.tool_calls.append(ToolCall())
                episode.status = Status.COMPLETED if finished else Status.TRUNCATED
                return
            started = time.monotonic()
            tool_calls = await asyncio.gather(
                *(self._call(rules, call, tool_slots) for call in calls)
            )
            episode.tool_s += time.monotonic() - started
            episode.tool_calls += tool_calls
            if any(call.result is None for call in tool_calls):  # nothing implements it
                episode.status = Status.COMPLETED
                return
            results = [(call.name or "", call.result or "") for call in tool_calls]
            result_tokens = self.chat.tool_results(
                results, rules.definitions, after=turn.tokens[-1]
            )
            if len(result_tokens) >= self._sampler.remaining_tokens(episode, options, lease.info):
                return
            episode.add_given(result_tokens)

    async def run_episode(
        self,
        episode: Trajectory,
        lease: EngineLease,
        tool_slots: asyncio.Semaphore,
        options: SamplingOptions,
    ) -> None:
        """Runs or resumes `episode` in place, until it ends or `options.should_stop` is true.

        An engine, grammar or task error marks the episode as failed and is not raised. The lease is
        always released. The episode is not scored.
        """
        try:
            if episode.error is None:
                await self._run_turns(episode, lease, tool_slots, options)
        except (EngineError, ConstraintError, TaskError) as error:
            episode.status, episode.error = Status.FAILED, error.with_traceback(None)
        finally:
            lease.release()
        episode.response = self.chat.decode(episode.tokens[len(episode.prompt_tokens) :])

    async def _score(self, reward: Reward, episode: Trajectory) -> float:
        loop = asyncio.get_running_loop()
        try:
            with as_ordinary_errors():
                outcome = await loop.run_in_executor(self._reward_executor, reward, episode)
                score = float(await outcome if inspect.isawaitable(outcome) else outcome)
        except Exception as error:
            raise RolloutError(
                f"The reward function must return a number, but failed with {error!r} on the "
                f"answer {episode.answer!r:.200}."
            ) from error
        if not math.isfinite(score):
            raise RolloutError(f"The reward function must return a finite number, not {score}.")
        return score

    def start(self, prompt: Prompt, samples: int) -> list[Trajectory]:
        """Tokenises `prompt` and returns `samples` new episodes for it.

        If the prompt cannot be used, the episodes are already marked as failed.
        """
        try:
            messages = [*self._settings.preamble, *prompt.messages]
            tokens = self.chat.prompt(messages, self.rules_for(prompt).definitions)
        except TaskError as error:
            return [
                Trajectory(prompt, [], status=Status.FAILED, error=error) for _ in range(samples)
            ]
        return [Trajectory(prompt, list(tokens)) for _ in range(samples)]

    async def run_all(
        self, request: RolloutRequest, prompts: Iterable[tuple[int, Prompt]], on_group: OnGroup
    ) -> None:
        """Runs and scores a group for each indexed prompt, and passes it to `on_group`."""
        settings, reward = self._settings, self._config.reward
        tool_slots = asyncio.Semaphore(settings.tool_concurrency)
        pending: dict[int, int] = {}
        sampling = {"temperature": settings.temperature}
        options = SamplingOptions(sampling, settings.max_response_tokens, request.weight_version)

        async def run(
            index: int, group: list[Trajectory], episode: Trajectory, lease: EngineLease
        ) -> None:
            await self.run_episode(episode, lease, tool_slots, options)
            slots.release()
            if reward and episode.error is None:
                episode.reward = await self._score(reward, episode)
            pending[index] -= 1
            if not pending[index]:
                del pending[index]
                on_group(index, group)

        engines = open_pool(
            request.urls, self._config.admin_key, settings.request_timeout_s, settings.retries
        )
        async with engines as pool, asyncio.TaskGroup() as tasks:
            slots = asyncio.Semaphore(request.episodes_per_engine * len(pool.engines))
            for index, prompt in prompts:
                group, pending[index] = self.start(prompt, request.samples), request.samples
                used: list[EngineLease] = []
                for episode in group:
                    await slots.acquire()
                    tasks.create_task(
                        run(index, group, episode, EngineLease(pool, used, len(group)))
                    )
                await asyncio.sleep(0)  # engines start while later prompts are tokenised
