"""Plays one episode with a user's agent: answers its calls, and judges how it ended."""

import asyncio
import time
from collections import defaultdict
from typing import Any, NoReturn

import xxhash
from aiohttp import web

from rollout.endpoint.agents import RunningAgent
from rollout.endpoint.protocol import (
    CONTEXT_EXCEEDED,
    LIMIT_REACHED,
    ApiError,
    ChatRequest,
    Completion,
    ended,
    other_route,
    reply_to,
    too_long,
)
from rollout.endpoint.server import serving
from rollout.endpoint.turns import Endpoint, Turns
from rollout.engine_pool import EngineLease
from rollout.errors import ConstraintError, RewardError, TaskError
from rollout.sampler import SamplingOptions
from rollout.trajectory import Status, Trajectory, Turn
from rollout.user_calls import described
from sglang_bridge.errors import EngineError

_BYTES_PER_TOKEN = 32
_MIN_BODY_LIMIT = 2**20
_RETRY_HEADER = "x-stainless-retry-count"
"""OpenAI's clients number their attempts in it."""

_Sampling = asyncio.Task[list[Completion]]


class AgentEpisode:
    """One run of the agent, and the calls that it makes."""

    def __init__(
        self, endpoint: Endpoint, episode: Trajectory, lease: EngineLease, options: SamplingOptions
    ) -> None:
        self._endpoint, self._episode, self._lease = endpoint, episode, lease
        self._turns = Turns(endpoint, episode, lease, options)
        self._context = 0
        self._under_way: set[_Sampling] = set()
        self._latest: dict[int, _Sampling] = {}
        self._undelivered: defaultdict[int, list[_Sampling]] = defaultdict(list)
        self._over: asyncio.Future[Exception | None] = asyncio.Future()
        """It is done once no call is answered any more, and has any engine's error."""
        self._idle_since = self._last_turn_at = time.monotonic()
        self._is_cut = False
        self._refusal: ApiError | None = None

    def _end(self, error: Exception | None = None) -> None:
        if not self._over.done():
            self._over.set_result(error)

    async def _sample(self, request: ChatRequest) -> Completion:
        try:
            completion = await self._turns.take(request, self._context)
        except TaskError as error:
            raise ApiError(str(error)) from None
        except (EngineError, ConstraintError) as error:
            self._end(error)
            raise ApiError(str(error), "engine_failed", 503) from None
        if completion is None:
            self._episode.unfinished = Turn(None)
            self._end()
            raise ended()
        self._last_turn_at = time.monotonic()
        return completion

    async def _sample_all(self, request: ChatRequest) -> list[Completion]:
        return [await self._sample(request) for _ in range(request.n or 1)]

    def _begin(self, request: ChatRequest) -> _Sampling:
        if not self._under_way:
            self._episode.tool_s += time.monotonic() - self._idle_since
        sampling = asyncio.create_task(self._sample_all(request))
        self._under_way.add(sampling)
        sampling.add_done_callback(self._note_end)
        return sampling

    def _note_end(self, sampling: _Sampling) -> None:
        self._under_way.remove(sampling)
        self._idle_since = time.monotonic()

    async def _complete(self, body: bytes, *, is_retry: bool) -> web.Response:
        """A client that hangs up and asks again gets the turn that was begun for it.

        To sample anew would train on two turns for one, or else favour those that end in time.
        """
        if self._over.done():
            raise ended()
        request, key = ChatRequest.parse(body), xxhash.xxh3_64_intdigest(body)
        if self._undelivered[key]:
            self._latest[key] = self._undelivered[key].pop()
        elif not (is_retry and key in self._latest):
            self._latest[key] = self._begin(request)
        sampling = self._latest[key]
        try:
            completions = await asyncio.shield(sampling)
        except asyncio.CancelledError:
            if sampling.cancelled():
                raise ended() from None
            self._undelivered[key].append(sampling)
            raise
        self._is_cut, self._refusal = completions[-1].is_cut, None
        if completions[-1].tokens:
            self._episode.answer = completions[-1].content
        return reply_to(request, completions)

    async def _handle(self, request: web.BaseRequest, route: str) -> web.Response:
        if (request.method, route) != ("POST", "v1/chat/completions"):
            return other_route(request.method, route)
        limit = max(_MIN_BODY_LIMIT, _BYTES_PER_TOKEN * self._context)
        try:
            try:
                if (request.content_length or 0) > limit:
                    raise too_long(self._context)
                body = await request.clone(client_max_size=limit).read()
            except web.HTTPRequestEntityTooLarge:
                raise too_long(self._context) from None
            return await self._complete(
                body, is_retry=request.headers.get(_RETRY_HEADER, "0") != "0"
            )
        except ApiError as error:
            self._refusal = error
            self._is_cut |= error.code in (CONTEXT_EXCEEDED, LIMIT_REACHED)
            raise

    async def _ends_in_time(self, agent: RunningAgent) -> bool:
        """Waits for the end. The time in which the model writes is not the agent's."""
        limit, endings = self._endpoint.settings.environment_timeout_s, (agent.ended, self._over)
        while not any(ending.done() for ending in endings):
            left = self._last_turn_at + limit - time.monotonic()
            if left <= 0 and not self._under_way:
                return False
            wait_s = left if left > 0 else limit
            await asyncio.wait(endings, timeout=wait_s, return_when=asyncio.FIRST_COMPLETED)
        return True

    def _keep_sequences(self) -> None:
        episode = self._episode
        episode.tool_s += time.monotonic() - self._idle_since
        episode.status = Status.TRUNCATED if self._is_cut else Status.COMPLETED
        if self._turns.sequences:
            first, *episode.branches = self._turns.sequences
            for name in ("tokens", "loss_mask", "rollout_log_probs", "messages", "turns"):
                setattr(episode, name, getattr(first, name))

    def _fail(self, problem: str, cause: Exception | None = None) -> NoReturn:
        """Leaving out just the episodes that break an agent would skew the rewards."""
        if self._is_cut:
            problem += " Its last call met a limit. Raise that, or return a reward in such a case."
        if self._endpoint.settings.on_reward_error == "raise":
            problem += " To go on without such episodes, set rollout.on_reward_error: fail-episode."
        raise RewardError(f"The agent {problem}") from cause

    def _outcome(self, agent: RunningAgent) -> Any:
        has_turns, outcome = bool(self._episode.turns), None
        try:
            outcome = agent.result()
        except Exception as error:  # it is the user's code
            # An episode that a limit has cut short is still scored, if something else can do that.
            config = self._endpoint.loop.config
            has_scorer = config.reward or config.group_reward or config.is_scored_later
            if not (self._is_cut and (has_scorer or not has_turns)):
                self._fail(f"failed with {described(error)}.", error)
        if not has_turns:
            reason = self._refusal or "Point its client at `base_url`."
            raise TaskError(f"The agent got no turn from the model. {reason}")
        return outcome

    async def play(self) -> Any:
        """Runs the agent, fills in the episode, and returns what the agent returned.

        Raises `RewardError` if the agent raises or hangs, and what an environment's episode would.
        """
        config = self._endpoint.loop.config
        assert config.agent
        self._context = self._endpoint.loop.sampler.context(await self._lease.server_info())
        async with serving(self._handle) as (base_url, secret):
            self._idle_since = self._last_turn_at = time.monotonic()
            agent = RunningAgent(config.agent, self._episode.prompt, base_url, secret)
            try:
                is_in_time = await self._ends_in_time(agent)
            finally:
                was_ended = self._over.done()
                self._end()
                for sampling in self._under_way:
                    sampling.cancel()
                await agent.stop(config.settings.environment_timeout_s)
                if self._under_way:
                    await asyncio.wait(self._under_way)
        self._keep_sequences()
        if error := self._over.result():
            raise error
        if not is_in_time:
            self._fail(
                f"neither got a turn nor returned in {config.settings.environment_timeout_s:g} s. "
                "If it needs longer, raise rollout.environment_timeout_s."
            )
        return None if was_ended else self._outcome(agent)
