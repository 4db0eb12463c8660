"""Runs one of slime's samples as an episode with tools."""

import asyncio
import json
import pickle
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from rollout import Prompt, Status, Trajectory
from rollout.agent_loop import AgentLoop, AgentLoopConfig
from rollout.engine_pool import EngineLease, EnginePool, open_pool
from rollout.errors import RewardError
from rollout.metrics import grammar_failures
from rollout.rewards import Scorer
from rollout.sampler import SamplingOptions, derived_seed
from rollout.slots import CallSlots
from rollout.task_checks import check_functions
from sglang_bridge.client import resolve_api_key
from specroll.console import note
from specroll.errors import ConfigError
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.slime import framework
from specroll.slime.rollout_hooks import RolloutHooks
from specroll.slime.sample_writer import replays_routing, write_episode, write_failure
from specroll.slime.samples import evaluation_set_of, has_failed
from specroll.slime.settings import GENERATE, HOOKS, KEY, ROLLOUT, constrains, flag
from specroll.slime.untemplate import messages_in
from specroll.task import tools_named
from specroll.user_code import optional_function

_UNFINISHED = "specroll_episode"
"""The attribute that holds an aborted episode while its sample waits in slime's buffer."""


def _take_unfinished(sample: Any) -> Trajectory | None:
    """Returns the episode that a sample is to continue, unless miles has reset it for a retry."""
    kept = vars(sample).pop(_UNFINISHED, None)
    episode: Trajectory | None = pickle.loads(kept) if isinstance(kept, bytes) else kept
    return episode if sample.tokens else None


@dataclass
class _RolloutPool:
    """The connections of the episodes that begin in one rollout."""

    rollout: int
    engines: EnginePool
    connections: AsyncExitStack
    episodes: int = 0
    groups: dict[Any, list[EngineLease]] = field(default_factory=dict)


class _LoopResources:
    """The engine connections of one event loop.

    A fully asynchronous rollout has a loop of its own, and its episodes outlast a rollout.
    """

    def __init__(self, hooks: RolloutHooks) -> None:
        self._hooks = hooks
        self._opening = asyncio.Lock()
        self._pool: _RolloutPool | None = None

    async def _close_if_done(self, pool: _RolloutPool | None) -> None:
        if pool and pool is not self._pool and not pool.episodes:
            await pool.connections.aclose()

    async def _open(self) -> _RolloutPool:
        engines, settings = self._hooks.engines, self._hooks.settings.rollout
        rollout, connections = self._hooks.rollouts, AsyncExitStack()
        keys = (engines.admin_key, resolve_api_key())
        opening = open_pool(engines.serving, keys, settings.request_timeout_s, settings.retries)
        return _RolloutPool(rollout, await connections.enter_async_context(opening), connections)

    @asynccontextmanager
    async def lease(self, group: Any, group_size: int) -> AsyncIterator[EngineLease]:
        """Yields a lease on the engines that served when the latest rollout began."""
        async with self._opening:
            if (pool := self._pool) is None or pool.rollout != self._hooks.rollouts:
                stale, pool = pool, await self._open()
                self._pool = pool
                await self._close_if_done(stale)
            pool.episodes += 1
        try:
            yield EngineLease(pool.engines, pool.groups.setdefault(group, []), group_size)
        finally:
            pool.episodes -= 1
            await self._close_if_done(pool)


class EpisodeGenerator:
    """Runs slime's samples through the agent loop, directly on the serving engines."""

    def __init__(self, args: Namespace, hooks: RolloutHooks) -> None:
        if not constrains(args, hooks.settings):
            raise ConfigError(
                f"{HOOKS[GENERATE]} needs {flag(ROLLOUT)} {HOOKS[ROLLOUT]}, and either "
                f"{KEY}.tools or {flag(GENERATE)} {HOOKS[GENERATE]}."
            )
        self._args, self._hooks = args, hooks
        self._tools = tools_named(hooks.settings.tools)
        self._environment = optional_function(hooks.settings.environment)
        check_functions(None, self._environment, None)
        self._agent_loop = cache(self._make_agent_loop)
        self._resources = cache(lambda event_loop: _LoopResources(hooks))
        self._tool_slots = CallSlots.for_tools(hooks.settings.rollout)
        self._scorer = Scorer(hooks.settings.rollout)
        self._failures_in_a_row = 0

    def _make_agent_loop(self, template_kwargs_json: str, context: int | None) -> AgentLoop:
        from_slime = {
            "max_context_tokens": context,
            "chat_template_kwargs": json.loads(template_kwargs_json),
        }
        settings = self._hooks.settings.rollout.model_copy(update=from_slime)
        model = local_folder(self._args.hf_checkpoint, TOKENIZER_FILES)
        admin_key = self._hooks.engines.admin_key
        config = AgentLoopConfig(model, settings, self._tools, None, admin_key, self._environment)
        return AgentLoop(config)

    def _setting(self, sample: Any, name: str) -> Any:
        """Returns the value of one of slime's flags, or the one of the sample's evaluation set."""
        own = getattr(evaluation_set_of(self._args, sample), name, None)
        return getattr(self._args, name) if own is None else own

    def _agent_loop_for(self, sample: Any) -> AgentLoop:
        args = self._args
        is_evaluated = evaluation_set_of(args, sample)
        context = args.eval_max_context_len if is_evaluated else args.rollout_max_context_len
        template_kwargs = self._setting(sample, "apply_chat_template_kwargs") or {}
        return self._agent_loop(json.dumps(template_kwargs), context)

    def _start(self, agent_loop: AgentLoop, sample: Any) -> Trajectory:
        """Returns a new trajectory that holds the sample's prompt."""
        prompt = Prompt(sample.prompt, sample.label, sample.metadata, sample.metadata.get("tools"))
        if not (self._setting(sample, "apply_chat_template") and isinstance(sample.prompt, str)):
            return agent_loop.start(prompt, 1)[0]
        if self._environment or (prompt.tools is None and self._tools):
            if prompt.tools is None and (messages := messages_in(agent_loop.chat, sample.prompt)):
                return agent_loop.start(Prompt(messages, sample.label, sample.metadata), 1)[0]
            missing = "environment" if self._environment else "tools"
            raise ConfigError(
                f"slime has applied the chat template without {KEY}.{missing}, so the model cannot "
                "see its tools. Remove --apply-chat-template, and that setting from any evaluation "
                "set. specroll then applies it."
            )
        return Trajectory(prompt, [])  # without messages, its text is encoded as it is

    def _count_failures(self, episode: Trajectory) -> None:
        """Counts consecutive failed episodes, and raises once a whole batch has failed.

        Otherwise slime would train on empty masks forever, or its filter would keep asking for more
        samples.
        """
        self._failures_in_a_row = self._failures_in_a_row + 1 if episode.error else 0
        if episode.error and self._failures_in_a_row == 1:
            note(f"An episode failed, and is left out of the loss: {episode.error}")
        batch = self._args.rollout_batch_size * self._args.n_samples_per_prompt
        if episode.error and self._failures_in_a_row >= batch:
            raise episode.error

    async def _play(
        self, agent_loop: AgentLoop, sample: Any, episode: Trajectory, options: SamplingOptions
    ) -> None:
        resources = self._resources(asyncio.get_running_loop())
        async with agent_loop.opened(episode) as opened:
            if opened:
                group = (sample.group_index, self._args.n_samples_per_prompt)
                async with resources.lease(*group) as lease:
                    await agent_loop.run_episode(opened, lease, self._tool_slots, options)
                if not episode.unfinished:
                    await self._scorer.score(episode, opened.environment.reward)
        is_strict = self._hooks.settings.rollout.on_reward_error == "raise"
        if is_strict and isinstance(episode.error, RewardError):
            raise episode.error

    def _write_reward(self, sample: Any, episode: Trajectory) -> None:
        """Gives the sample its environment's reward. slime scores only those that have none."""
        args, reward = self._args, episode.reward
        if episode.error and self._environment and not (args.custom_rm_path or args.rm_type):
            reward = 0.0  # until it gets its group's mean
        if reward is not None:
            keys = filter(None, (args.reward_key, args.eval_reward_key))
            named = dict.fromkeys(keys, reward) | {"reward": reward} | episode.scores
            is_keyed = args.reward_key or (args.eval_reward_key and evaluation_set_of(args, sample))
            sample.reward = named if is_keyed else reward

    async def generate(self, sample: Any, sampling: dict[str, Any]) -> Any:
        """Runs or continues the sample's episode, and returns the updated sample."""
        if has_failed(sample):  # it is back from the buffer, with the rest of an aborted group
            sample.reward, sample.remove_sample, sample.response_length = None, False, 0
        args, agent_loop = self._args, self._agent_loop_for(sample)
        episode = _take_unfinished(sample) or self._start(agent_loop, sample)
        off_policy = sample.loss_mask if sample.response_length else None
        tool_s = episode.tool_s
        if (seed := sampling.get("sampling_seed")) is not None:
            # slime gives every group of every rollout the same few seeds.
            sampling = sampling | {"sampling_seed": derived_seed(seed, sample.index)}
        options = SamplingOptions(
            # The token budget is the whole episode's.
            sampling={key: value for key, value in sampling.items() if key != "max_new_tokens"},
            max_response_tokens=sampling.get("max_new_tokens") or 2**31,
            should_stop=self._hooks.functions.abort_signal(),
            keeps_routing=replays_routing(args),
        )
        await self._play(agent_loop, sample, episode, options)
        self._hooks.grammar_failures |= grammar_failures([episode])
        self._count_failures(episode)
        sample.non_generation_time += episode.tool_s - tool_s
        is_aborted = episode.unfinished and episode.status is not Status.FAILED
        if is_aborted and self._environment:  # which is closed, so the episode must begin anew
            episode = Trajectory(episode.prompt, episode.prompt_tokens)
        elif self._environment and not episode.error:  # for slime's reward function to read
            sample.metadata |= episode.prompt.metadata
        if episode.error:
            replays_top_p = sampling.get("top_p", 1) != 1
            write_failure(args, agent_loop.chat, sample, episode, replays_top_p=replays_top_p)
        else:
            write_episode(args, agent_loop.chat, sample, episode)
            # slime has zeroed that mask if earlier policies' tokens are not to be trained on.
            for at, mask_value in enumerate((off_policy or [])[: sample.response_length]):
                sample.loss_mask[at] *= mask_value
        if episode.unfinished:
            is_stored = framework.stores_samples(args)
            setattr(sample, _UNFINISHED, pickle.dumps(episode) if is_stored else episode)
        self._write_reward(sample, episode)
        sample.status = sample.Status.ABORTED if is_aborted else sample.Status(episode.status.value)
        return sample
