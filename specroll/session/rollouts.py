"""Samples a rollout in the background, and again the groups that it lost when an engine died."""

import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any

from rollout import Prompt, Trajectory
from rollout.runner import OnGroup
from sglang_bridge.errors import EngineError
from specroll.asyncio_utils import EventLoopThread, Job
from specroll.console import progress

_MAX_RECOVERIES = 2
"""The most recoveries in one rollout. It is limited because a prompt may be killing the engine."""
_PROGRESS_EVERY_S = 0.2

RollOut = Callable[[Sequence[str], list[Prompt], OnGroup], Coroutine[Any, Any, object]]
Recover = Callable[["Rollout"], Sequence[str] | None]
"""Returns the engines on which to try a rollout again, or None if nothing has changed for them."""


class Rollout:
    """A group for each prompt, sampled from the weights of `version` or later ones."""

    def __init__(
        self, loop: EventLoopThread, prompts: list[Prompt], version: int, roll_out: RollOut
    ) -> None:
        self._loop, self._prompts, self._roll_out = loop, prompts, roll_out
        self.version = version
        self.groups: list[list[Trajectory]] = [[] for _ in prompts]
        self.seconds = 0.0
        """How long the sampling took, whether or not anyone waited for it."""
        self.is_claimed = False
        """Whether some call is waiting for it."""
        self.met_a_restart = False
        """Whether an engine has restarted or left service since the latest attempt began."""
        self._urls: Sequence[str] = ()
        self._job: Job[EngineError | None]

    def _lost(self) -> list[int]:
        """A group that lost an episode counts in full: its survivors are biased to short ones."""
        return [
            index
            for index, group in enumerate(self.groups)
            if not group or any(isinstance(episode.error, EngineError) for episode in group)
        ]

    @property
    def suspects(self) -> set[str]:
        """The engines that have had faults."""
        return {url for group in self.groups for episode in group for url, _ in episode.faults}

    def start(self, urls: Sequence[str]) -> None:
        """Begins to sample the groups that are missing or lost."""
        pending = self._lost()

        def keep(number: int, group: list[Trajectory]) -> None:
            self.groups[pending[number]] = group

        async def attempt() -> EngineError | None:
            started = time.perf_counter()
            try:
                await self._roll_out(urls, [self._prompts[index] for index in pending], keep)
            except EngineError as error:
                return error
            finally:
                self.seconds += time.perf_counter() - started
            return None

        self._urls, self.met_a_restart = urls, False
        self._job = self._loop.start(attempt)

    def confine_to(self, serving: Collection[str]) -> None:
        """Ends the attempt if it uses another engine, which may be paused and never answer."""
        if not all(url in serving for url in self._urls):
            self.met_a_restart = True
            self.cancel()

    def cancel(self) -> None:
        """Ends the attempt, and waits until its environments are closed."""
        self._job.cancel()

    def _attempt_error(self, title: str) -> EngineError | None:
        with progress(title, len(self.groups)) as advance:
            shown = 0
            while not self._job.ends_within(_PROGRESS_EVERY_S):
                advance((done := sum(map(bool, self.groups))) - shown)
                shown = done
        if self._job.was_cancelled:
            return EngineError("An engine left service during the rollout.")
        return self._job.result()

    def wait(self, title: str, recover: Recover) -> list[list[Trajectory]]:
        """Returns the groups. Any error, and Ctrl-C, leave those that did finish in `groups`."""
        try:
            error = self._attempt_error(title)
            for _ in range(_MAX_RECOVERIES):
                if not (self._lost() and (urls := recover(self))):
                    break
                self.start(urls)
                error = self._attempt_error(title)
        finally:
            self.cancel()
        groups = self.groups
        if error and not (all(groups) and any(not e.error for group in groups for e in group)):
            raise error
        return groups
