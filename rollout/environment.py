"""Defines `Environment`, the state of one episode, and runs its methods."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rollout.data.prompts import Message, Prompt, checked_messages
from rollout.errors import RolloutError, TaskError, shown
from rollout.trajectory import Trajectory
from rollout.user_calls import call_user, described

Score = float | Mapping[str, float]
Reply = str | Sequence[Message] | None

_RESET_GRACE_S = 10.0

_log = logging.getLogger(__name__)


class Environment:
    """The world of one episode. Subclass it, and override what your task needs.

    Each episode gets a new object, so its attributes are that episode's state. Keep the constructor
    cheap, and acquire resources in `reset`. Each method may be sync or async.

    Attributes:
        tools: Tools besides the shared ones, such as bound methods. It is read after `reset`.
        done: Set it in a tool to end the episode once that turn's calls have returned.
    """

    tools: Sequence[Callable[..., Any]] = ()
    done: bool = False

    def reset(self, prompt: Prompt) -> Reply | Awaitable[Reply]:
        """Prepares the episode, from its own copy of its prompt, with the label and metadata.

        Returns:
            The user's text or the messages to begin with, or None for the prompt's own.
        """
        return None

    def step(self, episode: Trajectory) -> Reply | Awaitable[Reply]:
        """Responds to a turn in which the model called no tool. Its text is `episode.answer`.

        Returns:
            The user's next text or messages, or None to end the episode. An error, a timeout or
            any other value counts as a broken reward, under `rollout.on_reward_error`.
        """
        return None

    def reward(self, episode: Trajectory) -> Score | Awaitable[Score] | None:
        """Scores the finished or truncated episode, unless a `reward` function was given.

        Returns:
            A number, or a dict with the key `reward` and any named scores.
        """
        return None

    def close(self) -> Awaitable[None] | None:
        """Frees what `reset` acquired. It runs however the episode ends, even if `reset` failed."""
        return None


EnvironmentFactory = Callable[[], Environment]
Agent = Callable[[Prompt, str], Score | Awaitable[Score | None] | None]
"""Plays one episode through an OpenAI client, given its prompt and the client's base URL."""


class EnvironmentFailure(RolloutError):  # noqa: N818, since `EnvironmentError` is a builtin
    """A user's environment raised, hung or returned something that cannot be used."""


def new_environment(factory: EnvironmentFactory) -> Environment:
    try:
        made = factory()
    except Exception as error:  # it is the user's code
        raise EnvironmentFailure(
            f"Creating the environment failed with {described(error)}. It gets no arguments, "
            "and the prompt goes to `reset`."
        ) from error
    require_environment(type(made))
    return made


def require_environment(kind: type) -> None:
    if not issubclass(kind, Environment):
        raise TaskError(f"`environment` must make an `Environment`, not a {kind.__name__}.")


def overridden(environment: Environment, name: str) -> Callable[..., Any] | None:
    """Returns a method if the user has overridden it. The others need no thread."""
    method: Callable[..., Any] = getattr(environment, name)
    return None if getattr(method, "__func__", None) is getattr(Environment, name) else method


class RunningEnvironment:
    """Calls one environment's methods within a time limit, and names what goes wrong."""

    def __init__(self, factory: EnvironmentFactory, timeout_s: float) -> None:
        self.own = new_environment(factory)
        self._timeout_s = timeout_s
        self._resetting: asyncio.Future[Any] | None = None

    async def _within_limit(self, name: str, call: Awaitable[Any]) -> Any:
        timer, where = asyncio.timeout(self._timeout_s), f"{type(self.own).__name__}.{name}"
        try:
            async with timer:
                return await call
        except Exception as error:
            if timer.expired():
                raise EnvironmentFailure(
                    f"{where} gave no result in {self._timeout_s:g} s. If it needs longer, raise "
                    "rollout.environment_timeout_s."
                ) from None
            raise EnvironmentFailure(f"{where} failed with {described(error)}.") from error

    async def _messages(self, name: str, call: Awaitable[Any]) -> list[Message] | None:
        reply = await self._within_limit(name, call)
        if reply is None:
            return None
        try:
            if not isinstance(reply, str | list | tuple) or not reply:
                raise ValueError(f"it is {shown(reply)}")
            return [*checked_messages(reply)]
        except ValueError as error:
            raise EnvironmentFailure(
                f"{type(self.own).__name__}.{name} must return text, a list of messages or None, "
                f"but {error}."
            ) from None

    async def reset(self, prompt: Prompt) -> list[Message] | None:
        if not (method := overridden(self.own, "reset")):
            return None
        self._resetting = asyncio.ensure_future(call_user(partial(method, prompt)))
        return await self._messages("reset", asyncio.shield(self._resetting))

    async def step(self, episode: Trajectory) -> list[Message] | None:
        if not (method := overridden(self.own, "step")):
            return None
        return await self._messages("step", call_user(partial(method, episode)))

    async def _close(self) -> None:
        if self._resetting:  # or what it is acquiring would never be freed
            await asyncio.wait([self._resetting], timeout=_RESET_GRACE_S)
            self._resetting.cancel()
        try:
            if method := overridden(self.own, "close"):
                await self._within_limit("close", call_user(method))
        except EnvironmentFailure as error:  # the episode itself is sound
            _log.warning("%s", error)

    async def close(self) -> None:
        """Closes the environment. A cancellation takes effect only after that."""
        if not (self._resetting or overridden(self.own, "close")):
            return
        closing, cancellation = asyncio.ensure_future(self._close()), None
        while not closing.done():
            try:
                await asyncio.shield(closing)
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation
