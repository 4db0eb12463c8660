"""Retries the groups of a rollout that were lost when an engine died."""

from collections.abc import Callable, Coroutine
from typing import Any

from rollout import Prompt, Trajectory
from rollout.agent_loop import OnGroup
from sglang_bridge.errors import EngineError
from specroll.asyncio_utils import run_sync
from specroll.console import progress

_MAX_RECOVERIES = 2
"""The most recoveries in one rollout. It is limited because a prompt may be killing the engine."""

RollOut = Callable[[list[Prompt], OnGroup], Coroutine[Any, Any, object]]


def roll_out_with_recovery(
    title: str, prompts: list[Prompt], roll_out: RollOut, recover: Callable[[set[str]], bool]
) -> list[list[Trajectory]]:
    """Returns a group for each prompt, sampling again the groups that an engine's fault hit.

    `recover` gets the URLs of the engines that had faults, and returns whether it restarted one. A
    group that lost an episode is sampled again in full, because the episodes that survived are
    biased towards short ones.
    """
    groups: list[list[Trajectory]] = [[] for _ in prompts]

    def attempt(pending: list[int]) -> EngineError | None:
        with progress(title, len(pending)) as advance:

            def keep(number: int, group: list[Trajectory]) -> None:
                groups[pending[number]] = group
                advance()

            try:
                run_sync(roll_out([prompts[index] for index in pending], keep))
            except EngineError as error:
                return error
        return None

    pending = list(range(len(prompts)))
    error = attempt(pending)
    for _ in range(_MAX_RECOVERIES):
        suspects = {url for i in pending for episode in groups[i] for url, _ in episode.faults}
        pending = [
            index
            for index in pending
            if not groups[index] or any(isinstance(e.error, EngineError) for e in groups[index])
        ]
        if not (pending and recover(suspects)):
            break
        error = attempt(pending)
    if error and not (all(groups) and any(not e.error for group in groups for e in group)):
        raise error
    return groups
