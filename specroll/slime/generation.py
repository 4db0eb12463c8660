"""Runs one of slime's samples as an episode with tools."""

import asyncio
import json
import pickle
from argparse import Namespace
from contextlib import AsyncExitStack
from typing import Any

from rollout import Prompt, Status, Trajectory
from rollout.agent_loop import AgentLoop, AgentLoopConfig
from rollout.engine_pool import Connections, EngineLease
from rollout.metrics import grammar_failures
from rollout.runner import EpisodeRunner, fatal_error
from rollout.sampler import SamplingOptions
from rollout.seeds import derived_seed
from rollout.task_checks import check_functions
from specroll.console import note
from specroll.errors import ConfigError
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.slime import branches, framework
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


def _has_reward_function(args: Namespace) -> bool:
    return any(getattr(args, name, None) for name in ("custom_rm_path", "rm_type"))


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
        self._agent = optional_function(hooks.settings.agent)
        check_functions(None, self._environment, None, self._agent)
        self._has_state = bool(self._environment or self._agent)
        """Whether the user's code opens and scores an episode, which then cannot be resumed."""
        self._runners: dict[tuple[str, int | None], EpisodeRunner] = {}
        # A fully asynchronous rollout has an event loop of its own.
        self._connections: dict[asyncio.AbstractEventLoop, Connections] = {}
        self._open = AsyncExitStack()
        self._failures_in_a_row = 0

    def _setting(self, sample: Any, name: str) -> Any:
        """Returns the value of one of slime's flags, or the one of the sample's evaluation set."""
        own = getattr(evaluation_set_of(self._args, sample), name, None)
        return getattr(self._args, name) if own is None else own

    def _runner_for(self, sample: Any) -> EpisodeRunner:
        """Returns the runner with the sample's context and template, which its set may choose."""
        args, hooks = self._args, self._hooks
        is_evaluated = evaluation_set_of(args, sample)
        context = args.eval_max_context_len if is_evaluated else args.rollout_max_context_len
        template_kwargs = self._setting(sample, "apply_chat_template_kwargs") or {}
        key = (json.dumps(template_kwargs), context)
        if key not in self._runners:
            from_slime = {"max_context_tokens": context, "chat_template_kwargs": template_kwargs}
            config = AgentLoopConfig(
                local_folder(args.hf_checkpoint, TOKENIZER_FILES),
                hooks.settings.rollout.model_copy(update=from_slime),
                self._tools,
                self._environment,
                admin_key=hooks.engines.admin_key,
                agent=self._agent,
                is_scored_later=_has_reward_function(args),
            )
            self._runners[key] = EpisodeRunner(config)
        return self._runners[key]

    async def _lease(self, runner: EpisodeRunner, sample: Any) -> EngineLease:
        """Returns a lease on the engines that served when the latest rollout began."""
        event_loop, hooks = asyncio.get_running_loop(), self._hooks
        if event_loop not in self._connections:
            self._connections[event_loop] = await self._open.enter_async_context(runner.connect())
        pool = await self._connections[event_loop].pool(hooks.engines.serving, hooks.rollouts)
        return pool.lease(sample.group_index, self._args.n_samples_per_prompt)

    def _start(self, agent_loop: AgentLoop, sample: Any) -> Trajectory:
        """Returns a new trajectory that holds the sample's prompt."""
        prompt = Prompt(sample.prompt, sample.label, sample.metadata, sample.metadata.get("tools"))
        if not (self._setting(sample, "apply_chat_template") and isinstance(sample.prompt, str)):
            return agent_loop.start(prompt, 1)[0]
        if self._has_state or (prompt.tools is None and self._tools):
            messages = messages_in(agent_loop.chat, sample.prompt)
            if messages and prompt.tools is None:
                return agent_loop.start(Prompt(messages, sample.label, sample.metadata), 1)[0]
            missing = "agent" if self._agent else "environment" if self._environment else "tools"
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
        if episode.error is None:
            self._failures_in_a_row = 0
            return
        self._failures_in_a_row += 1
        if self._failures_in_a_row == 1:
            note(f"An episode failed, and is left out of the loss: {episode.error}")
        batch_size = self._args.rollout_batch_size * self._args.n_samples_per_prompt
        if self._failures_in_a_row >= batch_size:
            raise episode.error

    def _options(self, sampling: dict[str, Any]) -> SamplingOptions:
        own = dict(sampling)
        budget = own.pop("max_new_tokens", None)  # which is the whole episode's
        return SamplingOptions(
            own,
            max_response_tokens=budget or 2**31,
            should_stop=self._hooks.functions.abort_signal(),
            keeps_routing=replays_routing(self._args),
        )

    def _write_reward(self, sample: Any, episode: Trajectory) -> None:
        """Gives the sample its episode's reward. slime scores only those that have none."""
        args, reward = self._args, episode.reward
        if episode.error and self._has_state and not _has_reward_function(args):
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
        args, runner = self._args, self._runner_for(sample)
        episode = _take_unfinished(sample) or self._start(runner.loop, sample)
        off_policy = sample.loss_mask if sample.response_length else None
        tool_s = episode.tool_s
        if (seed := sampling.get("sampling_seed")) is not None:
            # slime gives every group of every rollout the same few seeds.
            episode.seed = derived_seed(seed, sample.index)
        await runner.run(episode, await self._lease(runner, sample), self._options(sampling))
        if error := fatal_error([episode], self._hooks.settings.rollout):
            raise error
        self._hooks.grammar_failures |= grammar_failures([episode])
        self._count_failures(episode)
        sample.non_generation_time += episode.tool_s - tool_s
        is_aborted = episode.unfinished and episode.status is not Status.FAILED
        if is_aborted and self._has_state:  # which is gone, so the episode must begin anew
            episode = Trajectory(episode.prompt, episode.prompt_tokens)
        elif self._has_state and not episode.error:  # for slime's reward function to read
            sample.metadata |= episode.prompt.metadata
        if episode.error:
            replays_top_p = sampling.get("top_p", 1) != 1
            write_failure(args, runner.loop.chat, sample, episode, replays_top_p=replays_top_p)
        else:
            write_episode(args, runner.loop.chat, sample, episode)
            branches.attach(args, runner.loop.chat, sample, episode)
            # slime has zeroed that mask if earlier policies' tokens are not to be trained on.
            for at, mask_value in enumerate((off_policy or [])[: sample.response_length]):
                sample.loss_mask[at] *= mask_value
        if episode.unfinished:
            is_stored = framework.stores_samples(args)
            setattr(sample, _UNFINISHED, pickle.dumps(episode) if is_stored else episode)
        self._write_reward(sample, episode)
        sample.status = sample.Status.ABORTED if is_aborted else sample.Status(episode.status.value)
        return sample
