"""Samples one turn from the engines: resumes aborts, retries failures and audits each reply."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rollout.chat.chat_template import ChatTemplate
from rollout.engine_pool import EngineLease, PooledEngine
from rollout.errors import ConstraintError, TaskError
from rollout.grammar.constraint import Grammars
from rollout.grammar.turn import TurnRules, TurnState
from rollout.settings import RolloutSettings
from rollout.trajectory import Routing, Trajectory, Turn
from sglang_bridge.engine_status import ServerInfo
from sglang_bridge.errors import EngineError, EngineRefusalError
from sglang_bridge.generation import NEUTRAL_SAMPLING, Generation
from sglang_bridge.protocol import RESUME_PARAMETER

_MAX_IDLE_ABORTS = 50
_IDLE_ABORT_WAIT_S = 0.1
_MAX_NUCLEUS = 1024
"""The top-k that goes with a lone top-p, since SGLang reports a support only under a finite one."""


def no_room(tokens: int, context: int) -> TaskError:
    """Returns the error for a prompt that fills the context. 0 `tokens` means too many to count."""
    return TaskError(
        f"A prompt of {tokens or f'over {context}'} tokens leaves no room to answer. "
        f"Shorten it, or raise max_context_tokens and the engine's context from {context}."
    )


@dataclass(frozen=True)
class SamplingOptions:
    """The sampling options that can differ from one episode to the next."""

    sampling: Mapping[str, Any]
    """SGLang's `sampling_params`. Its `stop` and `stop_token_ids` end a turn."""
    max_response_tokens: int
    weight_versions: Collection[str] | None = None
    """The versions that a reply may have, or None to accept any."""
    should_stop: Callable[[], bool] | None = None
    """A check before each request. If it returns true, the episode stops and can be resumed."""
    keeps_routing: bool = False
    """Whether to fill `Turn.routing`, for a trainer that replays an MoE model's routing."""
    keeps_supports: bool = False
    """Whether to fetch the tokens that top-p and top-k left, and the log-probs among those."""

    @classmethod
    def of(cls, settings: RolloutSettings, weight_versions: Collection[str] | None) -> Self:
        sampling = {
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k or (_MAX_NUCLEUS if settings.needs_supports else -1),
            "stop": list(settings.stop) or None,
        }
        limit = settings.max_response_tokens
        return cls(sampling, limit, weight_versions, keeps_supports=settings.needs_supports)


class Sampler:
    """Samples the model's turns within the token limits, and checks them against their grammar."""

    def __init__(self, chat: ChatTemplate, grammars: Grammars, settings: RolloutSettings) -> None:
        self._chat = chat
        self._grammars = grammars
        self._settings = settings

    def context(self, engine: ServerInfo) -> int:
        """Returns the most tokens that an episode may have, its prompt included."""
        return min(self._settings.max_context_tokens or engine.max_tokens, engine.max_tokens)

    def remaining_tokens(
        self, episode: Trajectory, options: SamplingOptions, engine: ServerInfo
    ) -> int:
        """Returns how many more tokens fit within the response and context limits."""
        context_left = self.context(engine) - len(episode.tokens)
        return min(options.max_response_tokens - episode.response_length, context_left)

    def _stop_tokens(self, options: SamplingOptions) -> set[int]:
        return self._chat.stop_tokens.union(options.sampling.get("stop_token_ids") or ())

    def _has_stop_string(self, tokens: Sequence[int], options: SamplingOptions) -> bool:
        if not (stops := options.sampling.get("stop")):
            return False
        text = self._chat.decode(tokens)
        return stops in text if isinstance(stops, str) else any(stop in text for stop in stops)

    def is_finished(self, tokens: Sequence[int], options: SamplingOptions) -> bool:
        """Returns whether a turn's tokens end with a stop token, or hold a stop string."""
        ends_with_stop = not self._stop_tokens(options).isdisjoint(tokens[-1:])
        return ends_with_stop or self._has_stop_string(tokens, options)

    def _trimmed(
        self, reply: Generation, turn: Turn, remaining_tokens: int, options: SamplingOptions
    ) -> Generation:
        """Cuts `reply` after its first stop token or stop string, or at the token limit.

        A verify step can emit tokens beyond any of them.
        """

        def reaches_stop_string(length: int) -> bool:
            return self._has_stop_string(turn.tokens + reply.tokens[:length], options)

        stop_tokens = self._stop_tokens(options)
        stops = (i + 1 for i, token in enumerate(reply.tokens) if token in stop_tokens)
        end = min(next(stops, len(reply.tokens)), remaining_tokens)
        if reaches_stop_string(end):
            end = bisect_left(range(end), True, key=reaches_stop_string)
        return reply.first(end)

    async def _request(
        self,
        engine: PooledEngine,
        episode: Trajectory,
        turn: Turn,
        remaining_tokens: int,
        options: SamplingOptions,
        dp_rank: int | None,
    ) -> Generation:
        """Sends one request that continues `turn`, checks the reply, and appends it to `turn`."""
        url, allowed = engine.client.url, options.weight_versions
        parameters = {**NEUTRAL_SAMPLING, **options.sampling}
        if turn.constraint:
            parameters |= turn.constraint.request
        # Other engines may sample more slowly from a seed, and would not repeat anyway.
        if parameters["sampling_seed"] is not None or (await engine.info()).samples_from_seeds:
            parameters["sampling_seed"] = episode.seed + len(episode.turns)
        if extra := self._chat.extra_stops:
            parameters["stop_token_ids"] = [*(parameters.get("stop_token_ids") or ()), *extra]
        if turn.constraint and turn.tokens:
            resume = {RESUME_PARAMETER: len(turn.tokens)}
            parameters["custom_params"] = (parameters["custom_params"] or {}) | resume
        prompt = episode.tokens + turn.tokens
        routed = max((r.stop for one in (*episode.turns, turn) for r in one.routing), default=0)
        reply = await engine.client.sample(
            prompt,
            max_new_tokens=remaining_tokens,
            routed_experts_from=routed if options.keeps_routing else None,
            dp_rank=dp_rank,
            with_supports=options.keeps_supports,
            **parameters,
        )
        reply = self._trimmed(reply, turn, remaining_tokens, options)
        others = {used for used, _ in reply.versions}.difference(allowed or ())
        if allowed and others:
            raise EngineError(
                f"{url} sampled from the weights {min(others)!r}, where "
                f"{' or '.join(map(repr, allowed))} were synced. It was restarted, or something "
                "else pushed to it."
            )
        if options.keeps_supports and len(reply.supports) != len(reply.tokens):
            raise TaskError(
                f"{url} does not say which tokens top-p and top-k left, so the trainer's log-probs "
                "would differ from its own. Use SGLang 0.5.22 or later, or remove those settings."
            )
        if not (reply.tokens or reply.aborted):
            raise EngineError(f"{url} finished a request without a token.")
        try:
            masks = await asyncio.to_thread(
                self._grammars.audit, turn.constraint, reply.tokens, reply.log_probs, turn.tokens
            )
        except ConstraintError as error:
            raise ConstraintError(
                f"{url} did not apply the grammar: {error}. Check that no proxy is in between, "
                "and that it serves this model, with the same version of its grammar library."
            ) from None
        if options.keeps_routing and reply.tokens:
            if not (experts := reply.meta.pop("routed_experts", None)):
                raise EngineError(
                    f"{url} returned no routed experts. It must serve an MoE model, with "
                    "--enable-return-routed-experts."
                )
            # The last token has not been through the model yet.
            turn.routing.append(Routing(routed, len(prompt) + len(reply.tokens) - 1, experts))
        turn.extend(reply, masks, url, episode.response_length)
        return reply

    async def turn(
        self,
        lease: EngineLease,
        episode: Trajectory,
        rules: TurnRules,
        state: TurnState,
        options: SamplingOptions,
    ) -> Turn | None:
        """Samples the next turn of `episode`, which is empty if no more tokens fit.

        Returns None if `options.should_stop` is true. The partial turn is then kept in
        `episode.unfinished`, and the next call resumes it. A failed request is retried up to
        `retries` times, on another engine if there is one.
        """
        turn = episode.unfinished or Turn(None)
        episode.unfinished = None
        faults = idle_aborts = longest = 0
        while True:
            if options.should_stop and options.should_stop():
                episode.unfinished = turn
                return None
            engine = await lease.engine()
            sent_at = time.monotonic()
            try:
                lease.info = info = await engine.info()
                constraint = rules.constraint(state, info)
                # Only the plugin can resume a grammar in mid-turn. Otherwise the turn starts over.
                must_restart = constraint and turn.tokens and not await engine.has_plugin()
                if must_restart or constraint != turn.constraint:
                    turn = Turn(constraint)
                remaining_tokens = self.remaining_tokens(episode, options, info) - len(turn.tokens)
                if remaining_tokens <= 0:
                    if not (episode.turns or turn.tokens):
                        raise no_room(len(episode.tokens), self.context(info))
                    return turn
                reply = await self._request(
                    engine, episode, turn, remaining_tokens, options, lease.dp_rank()
                )
                if not reply.aborted or self.is_finished(turn.tokens, options):
                    engine.consecutive_failures = 0
                    return turn
                if len(turn.tokens) > longest:
                    longest, idle_aborts = len(turn.tokens), 0
                elif idle_aborts == _MAX_IDLE_ABORTS:
                    raise EngineError(f"{engine.client.url} aborts every request. See its log.")
                else:
                    idle_aborts += 1
                    await asyncio.sleep(_IDLE_ABORT_WAIT_S)
            except EngineRefusalError:
                raise  # any engine would refuse it
            except (EngineError, ConstraintError) as fault:
                engine.record_failure(fault, sent_at)
                episode.faults.append((engine.client.url, fault.with_traceback(None)))
                lease.release(failed=True)
                faults += 1
                if faults > self._settings.retries:
                    raise
