"""Runs one of slime's samples as an episode with tools, and writes the result into the sample."""

import asyncio
import base64
from argparse import Namespace
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Any

import numpy

from rollout import Prompt, Status, Trajectory
from rollout.agent_loop import AgentLoop, AgentLoopConfig
from rollout.engine_pool import EngineLease, EnginePool, PooledEngine, open_pool
from rollout.metrics import grammar_failures
from rollout.sampler import SamplingOptions
from rollout.trajectory import Turn
from sglang_bridge.client import Generation
from specroll.console import note
from specroll.errors import ConfigError
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.slime.rollout_hooks import RolloutHooks
from specroll.slime.samples import METADATA_KEY, has_failed
from specroll.slime.settings import GENERATE, HOOKS, KEY, ROLLOUT, flag, uses
from specroll.task import load_function

_UNFINISHED = "specroll_episode"
"""The attribute that holds an aborted episode while its sample waits in slime's buffer."""
_TOP_P_KEYS = ("top_p_token_ids", "top_p_token_offsets")
# Not passed on: the episode has one token budget, and a turn ends at the model's stop token.
_IGNORED = ("max_new_tokens", "stop", "stop_token_ids")


def _top_p_data(reply: Generation) -> dict[str, str]:
    """Returns slime's top-p replay data for a reply, without that of any trimmed tokens."""
    if not all(reply.meta.get(key) is not None for key in _TOP_P_KEYS):
        return {}
    ids, offsets = (
        numpy.frombuffer(base64.b64decode(reply.meta[k]), numpy.int32) for k in _TOP_P_KEYS
    )
    offsets = offsets[: len(reply.tokens) + 1]
    kept = (ids[: offsets[-1]], offsets)
    return {
        k: base64.b64encode(a.tobytes()).decode() for k, a in zip(_TOP_P_KEYS, kept, strict=True)
    }


def _meta_info(reply: Generation) -> dict[str, Any]:
    """Returns a reply's `meta_info` under the key names that slime reads."""
    return {
        "finish_reason": {"type": "abort"},
        "completion_tokens": len(reply.tokens),
        "spec_verify_ct": reply.counts.verify_steps,
        "spec_accept_token_num": reply.counts.accepted,
        "spec_draft_token_num": reply.meta.get("spec_num_proposed_drafts", 0),
        **{key: reply.meta.get(key, 0) for key in ("cached_tokens", "prompt_tokens")},
        **_top_p_data(reply),
    }


class EpisodeGenerator:
    """Runs slime's samples through the agent loop, directly on the serving engines."""

    def __init__(self, args: Namespace, hooks: RolloutHooks | None) -> None:
        if hooks is None or not uses(args, GENERATE):
            raise ConfigError(
                f"{HOOKS[GENERATE]} must be given as {flag(GENERATE)}, with {flag(ROLLOUT)} "
                f"{HOOKS[ROLLOUT]}."
            )
        self._args, self._hooks = args, hooks
        from_slime = {
            "max_context_tokens": args.rollout_max_context_len,
            "chat_template_kwargs": args.apply_chat_template_kwargs or {},
        }
        self._settings = hooks.settings.rollout.model_copy(update=from_slime)
        tools = list(map(load_function, hooks.settings.tools))
        model = local_folder(args.hf_checkpoint, TOKENIZER_FILES)
        self._agent_loop = AgentLoop(
            AgentLoopConfig(model, self._settings, tools, None, hooks.engines.admin_key)
        )
        self._tool_slots = asyncio.Semaphore(self._settings.tool_concurrency)
        self._failures_in_a_row = 0
        self._opening = asyncio.Lock()
        self._connections = AsyncExitStack()
        self._pool: tuple[int, EnginePool] | None = None
        self._groups: dict[Any, list[PooledEngine]] = {}

    async def _lease(self, sample: Any) -> EngineLease:
        """Returns an engine lease for a sample. The pool is opened again for each rollout."""
        async with self._opening:
            if self._pool is None or self._pool[0] != self._hooks.rollouts:
                await self._connections.aclose()
                engines, settings = self._hooks.engines, self._settings
                opening = open_pool(
                    engines.serving, engines.admin_key, settings.request_timeout_s, settings.retries
                )
                self._pool = (
                    self._hooks.rollouts,
                    await self._connections.enter_async_context(opening),
                )
                self._groups = {}
        used = self._groups.setdefault(sample.group_index, [])
        return EngineLease(self._pool[1], used, self._args.n_samples_per_prompt)

    def _start(self, sample: Any) -> Trajectory:
        """Returns a new trajectory that holds the sample's prompt."""
        prompt = Prompt(sample.prompt, sample.label, sample.metadata, sample.metadata.get("tools"))
        if not (self._args.apply_chat_template and isinstance(sample.prompt, str)):
            return self._agent_loop.start(prompt, 1)[0]
        if prompt.tools is None and self._hooks.settings.tools:
            raise ConfigError(
                f"slime has applied the chat template without {KEY}.tools, so the model cannot see "
                "them. Remove --apply-chat-template, and specroll applies it."
            )
        return Trajectory(prompt, self._agent_loop.chat.encode(sample.prompt))

    def _write_turn(self, sample: Any, turn: Turn) -> None:
        start = len(sample.tokens)
        for _, reply in turn.replies:
            sample.append_response_tokens(
                self._args,
                tokens=reply.tokens,
                log_probs=reply.log_probs,
                meta_info=_meta_info(reply),
            )
        sample.weight_versions += [span.weight_version for span in turn.spans]
        constraint = turn.constraint and asdict(turn.constraint)
        sample.metadata[METADATA_KEY]["turns"].append(
            {"start": start, "stop": len(sample.tokens), "constraint": constraint}
        )

    def _write(self, sample: Any, episode: Trajectory) -> None:
        """Writes the whole episode into the sample, replacing what was there.

        Appending would be wrong, because an unfinished turn may have had to start over.
        """
        prompt = episode.prompt_tokens
        sample.tokens, sample.response_length, sample.weight_versions = list(prompt), 0, []
        sample.loss_mask, sample.rollout_log_probs = [], []
        sample.rollout_top_p_token_ids = sample.rollout_top_p_token_offsets = None
        sample.spec_info, sample.prefix_cache_info = sample.SpecInfo(), sample.PrefixCacheInfo()
        calls = [asdict(call) for call in episode.tool_calls]
        sample.metadata[METADATA_KEY] = {"turns": [], "tool_calls": calls, "answer": episode.answer}
        for turn in [*episode.turns, *filter(None, [episode.unfinished])]:
            if turn.tokens:
                given = episode.tokens[len(sample.tokens) : len(prompt) + turn.spans[0].start]
                sample.append_response_tokens(self._args, tokens=given, trainable=False)
                self._write_turn(sample, turn)
        sample.response = self._agent_loop.chat.decode(sample.tokens[len(prompt) :])
        sample.metadata["round_number"] = len(episode.turns)

    def _write_failure(self, sample: Any, episode: Trajectory, replays_top_p: bool) -> None:
        """Gives a failed sample placeholder tokens with no loss, since slime still trains on it."""
        stop = self._agent_loop.chat.grammar_stops[0]
        self._write(sample, Trajectory(episode.prompt, [stop]))
        if replays_top_p:
            sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets = [], [0]
        sample.append_response_tokens(self._args, tokens=[stop], trainable=False)
        sample.remove_sample, sample.metadata[METADATA_KEY]["error"] = True, str(episode.error)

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

    async def generate(self, sample: Any, sampling: dict[str, Any]) -> Any:
        """Runs or continues the sample's episode, and returns the updated sample."""
        from slime.rollout.sglang_rollout import GenerateState

        if has_failed(sample):  # it is back from the buffer, with the rest of an aborted group
            sample.reward, sample.remove_sample, sample.response_length = None, False, 0
        episode = vars(sample).pop(_UNFINISHED, None) or self._start(sample)
        off_policy = sample.loss_mask if sample.response_length else None
        state, tool_s = GenerateState(self._args), episode.tool_s
        options = SamplingOptions(
            sampling={key: value for key, value in sampling.items() if key not in _IGNORED},
            max_response_tokens=sampling.get("max_new_tokens") or 2**31,
            should_stop=lambda: state.aborted,
        )
        await self._agent_loop.run_episode(
            episode, await self._lease(sample), self._tool_slots, options
        )
        self._hooks.grammar_failures |= grammar_failures([episode])
        self._count_failures(episode)
        if episode.error:
            self._write_failure(sample, episode, sampling.get("top_p", 1) != 1)
        else:
            self._write(sample, episode)
            # slime has zeroed that mask if earlier policies' tokens are not to be trained on.
            for at, mask_value in enumerate((off_policy or [])[: sample.response_length]):
                sample.loss_mask[at] *= mask_value
        if episode.unfinished:
            setattr(sample, _UNFINISHED, episode)
        is_aborted = episode.unfinished and episode.status is not Status.FAILED
        sample.status = sample.Status.ABORTED if is_aborted else sample.Status(episode.status.value)
        sample.non_generation_time += episode.tool_s - tool_s
        return sample
