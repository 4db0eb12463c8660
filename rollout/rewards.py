"""Scores episodes and groups with a user's functions, side by side and within a time limit."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from rollout.data.columns import is_column
from rollout.environment import Score
from rollout.errors import RewardError, shown
from rollout.settings import RolloutSettings
from rollout.slots import CallSlots
from rollout.trajectory import Trajectory
from rollout.user_calls import call_user, described

Reward = Callable[[Trajectory], Score | Awaitable[Score]]
GroupReward = Callable[[list[Trajectory]], Sequence[Score] | Awaitable[Sequence[Score]]]


def _real(value: Any) -> float:
    """Converts a real number of any library. `float` alone would also parse text."""
    if hasattr(value, "item"):
        value = value.item()  # NumPy's text and complex numbers have a `__float__` too
    if not hasattr(value, "__float__"):
        raise TypeError
    return float(value)


def _numbers(outcome: Any) -> dict[str, float]:
    """Returns a reward's outcome as named numbers, among them `reward`."""
    named = outcome if isinstance(outcome, Mapping) else {"reward": outcome}
    if "reward" not in named:
        raise RewardError(f"returned the scores {list(named)}, and none is named `reward`")
    try:
        numbers = {str(name): _real(value) for name, value in named.items()}
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise RewardError(
            f"must return a number or a dict of numbers, not {shown(outcome)}"
        ) from None
    if not all(map(math.isfinite, numbers.values())):
        raise RewardError(f"must return a finite number, not {shown(outcome)}")
    return numbers


class Scorer:
    """Sets the rewards of episodes. One that gets no reward is marked failed."""

    def __init__(self, settings: RolloutSettings) -> None:
        self._settings = settings
        self._threads = CallSlots(
            "reward_concurrency", settings.reward_concurrency, settings.reward_timeout_s
        )

    async def _call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        limit = self._settings.reward_timeout_s
        slot = nullcontext() if inspect.iscoroutinefunction(function) else self._threads
        async with slot:
            timer = asyncio.timeout(limit)
            try:
                async with timer:
                    return await call_user(partial(function, argument))
            except Exception as error:
                if timer.expired():
                    raise RewardError(
                        f"gave no result in {limit:g} s, which is rollout.reward_timeout_s"
                    ) from None
                raise RewardError(f"failed with {described(error)}") from error

    def _fail(self, episodes: Sequence[Trajectory], what: str, problem: RewardError) -> None:
        first = episodes[0]
        asked = next((m["content"] for m in first.prompt.messages[::-1] if m["role"] == "user"), "")
        message = f"{what} {problem}. The prompt was {asked!r:.200}, "
        message += f"and the answer {first.answer!r:.200}."
        if self._settings.on_reward_error == "raise":
            message += " To go on without such episodes, set rollout.on_reward_error: fail-episode."
        error = RewardError(message)
        error.__cause__ = problem.__cause__
        for episode in episodes:
            episode.fail(error)

    async def score(self, episode: Trajectory, reward: Reward | None, outcome: Any = None) -> None:
        """Scores an episode with `reward`, unless its agent has returned an `outcome`."""
        what = "The reward function" if outcome is None else "The agent"
        if episode.error is None and (reward or outcome is not None):
            try:
                if reward and outcome is None:
                    outcome = await self._call(reward, episode)
                episode.scores = _numbers(outcome)
                episode.reward = episode.scores.pop("reward")
            except RewardError as problem:
                self._fail([episode], what, problem)

    async def score_group(self, group: Sequence[Trajectory], reward: GroupReward | None) -> None:
        """Replaces the rewards of the episodes that have not failed, and adds to their scores."""
        sound = [episode for episode in group if episode.error is None]
        if not (reward and sound):
            return
        try:
            outcomes = await self._call(reward, list(sound))
            if not is_column(outcomes) or len(outcomes) != len(sound):
                raise RewardError(
                    f"must return a list of {len(sound)} rewards, not {shown(outcomes)}"
                )
            for episode, numbers in zip(sound, list(map(_numbers, outcomes)), strict=True):
                episode.reward = numbers.pop("reward")
                episode.scores |= numbers
        except RewardError as problem:
            self._fail(sound, "The group's reward function", problem)
