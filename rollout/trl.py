"""Adapts reward functions that were written for TRL's trainers."""

import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from rollout.environment import Score
from rollout.errors import TaskError, shown
from rollout.rewards import Reward
from rollout.trajectory import Trajectory


def _arguments(episode: Trajectory, label: str) -> dict[str, list[Any]]:
    """Returns a batch of one. As in TRL, a completion is text only if its prompt is."""
    messages, prompt = episode.messages, episode.prompt
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    completion: Any = messages[turns[-len(episode.turns)] :]
    if isinstance(prompt.content, str):
        completion = messages[turns[-1]]["content"]
    row = {**prompt.metadata, label: prompt.label, "prompts": prompt.content}
    row |= {"completions": completion, "completion_ids": episode.tokens[-episode.response_length :]}
    return {name: [value] for name, value in row.items()}


def _total(names: Sequence[str], weights: Sequence[float], results: Sequence[Any]) -> Score:
    scores, total = {}, 0.0
    for name, weight, result in zip(names, weights, results, strict=True):
        if not hasattr(result, "__len__") or len(result) != 1:
            raise ValueError(f"{name} must return one reward for each completion: {shown(result)}")
        if result[0] is not None and not math.isnan(result[0]):  # it does not apply to this row
            scores[name] = result[0]
            total += weight * result[0]
    return scores | {"reward": total}


def _score(*given: Any, weights: Sequence[float], label: str) -> Score | Awaitable[Score]:
    *functions, episode = given
    names = [getattr(getattr(f, "func", f), "__name__", type(f).__name__) for f in functions]
    results = [function(**_arguments(episode, label)) for function in functions]

    async def awaited() -> Score:
        return _total(names, weights, [await r if inspect.isawaitable(r) else r for r in results])

    return awaited() if any(map(inspect.isawaitable, results)) else _total(names, weights, results)


def trl_reward(
    *functions: Callable[..., Any], weights: Sequence[float] | None = None, label: str = "label"
) -> Reward:
    """Returns a `reward` that is the weighted sum of TRL's functions, each also a named score.

    Args:
        functions: Plain or async functions of `prompts`, `completions`, `completion_ids` and the
            data's columns, each a list, which return a list. They get one episode at a time.
        weights: One for each function. By default all are 1.
        label: The name under which they get the prompt's label.

    Raises:
        TaskError: No function is given, or the weights do not match them.
    """
    weights = [1.0] * len(functions) if weights is None else list(weights)
    if not (functions and all(map(callable, functions)) and len(weights) == len(functions)):
        raise TaskError("`trl_reward` takes one or more functions, and a weight for each or none.")
    return partial(_score, *functions, weights=weights, label=label)
