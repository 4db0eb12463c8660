"""Samples a session's rollouts in the background, and keeps track of those that are under way."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollout import Prompt, RolloutError, RolloutManager, RolloutSettings, Trajectory
from rollout.seeds import derived_seed
from rollout.task_checks import reward_functions
from sglang_bridge.errors import EngineError
from specroll.asyncio_utils import EventLoopThread, Job
from specroll.console import progress
from specroll.session.iteration import Groups

_PROGRESS_EVERY_S = 0.2
_TRAINING = "training"


class Rollout:
    """A group for each prompt, sampled from the weights of `version` or later ones.

    An attempt is a `start` and a `wait`. If an engine dies, another attempt samples what was lost.
    """

    def __init__(
        self,
        loop: EventLoopThread,
        manager: RolloutManager,
        prompts: list[Prompt],
        version: int,
        samples: int | None,
        seed: int,
    ) -> None:
        self._loop, self._manager, self._prompts, self._samples = loop, manager, prompts, samples
        self.version, self._seed = version, seed
        self.groups: Groups = [[] for _ in prompts]
        """The groups that have finished, even after an error or Ctrl-C. The others are empty."""
        self.started = time.perf_counter()
        self.seconds = 0.0
        """How long the sampling took, whether or not anyone waited for it."""
        self.is_claimed = False
        """Whether some call is waiting for it."""
        self.met_a_restart = False
        """Whether an engine has restarted or left service since the latest attempt began."""
        self._urls: Sequence[str] = ()
        self._job: Job[EngineError | None]
        self._error: EngineError | None = None

    @property
    def episodes(self) -> list[Trajectory]:
        return [episode for group in self.groups for episode in group]

    @property
    def lost(self) -> list[int]:
        """A group that lost an episode counts in full: its survivors are biased to short ones."""
        return [
            index
            for index, group in enumerate(self.groups)
            if not group or any(isinstance(episode.error, EngineError) for episode in group)
        ]

    @property
    def suspects(self) -> set[str]:
        """The engines that have had faults."""
        return {url for episode in self.episodes for url, _ in episode.faults}

    async def _attempt(self) -> EngineError | None:
        started, lost = time.perf_counter(), self.lost

        def keep(number: int, group: list[Trajectory]) -> None:
            self.groups[lost[number]] = group

        try:
            await self._manager.rollout(
                self._urls,
                [self._prompts[index] for index in lost],
                samples_per_prompt=self._samples,
                weight_version=str(self.version),
                seed=[derived_seed(self._seed, index) for index in lost],
                on_group=keep,
            )
        except EngineError as error:
            return error
        finally:
            self.seconds += time.perf_counter() - started
        return None

    def start(self, urls: Sequence[str]) -> None:
        """Begins to sample the groups that are missing or lost."""
        self._urls, self.met_a_restart = urls, False
        self._job = self._loop.start(self._attempt)

    def confine_to(self, serving: Collection[str]) -> None:
        """Ends the attempt if it uses another engine, which may be paused and never answer."""
        if not all(url in serving for url in self._urls):
            self.met_a_restart = True
            self.cancel()

    def cancel(self) -> None:
        """Ends the attempt, and waits until its environments are closed."""
        self._job.cancel()

    def wait(self, title: str) -> None:
        """Waits until the attempt has ended. An engine's error is left to `result`."""
        with progress(title, len(self.groups)) as advance:
            shown = 0
            while not self._job.ends_within(_PROGRESS_EVERY_S):
                done = sum(map(bool, self.groups))
                advance(done - shown)
                shown = done
        if self._job.was_cancelled:
            self._error = EngineError("An engine left service during the rollout.")
        else:
            self._error = self._job.result()

    def result(self) -> Groups:
        """Returns the groups, or raises the last attempt's error if they are of no use."""
        is_usable = all(self.groups) and any(not episode.error for episode in self.episodes)
        if self._error and not is_usable:
            raise self._error
        return self.groups


class Rollouts:
    """Holds the rollout managers, one for each distinct set of settings, and their event loop.

    `task` has the task's functions, as keyword arguments of `RolloutManager`.
    """

    def __init__(
        self,
        settings: RolloutSettings,
        model: Path,
        task: Mapping[str, Any],
        admin_key: str | None,
        seed: int,
    ) -> None:
        reward_functions(task["reward"], task["environment"], task["group_reward"], task["agent"])
        self._settings, self._model, self._seed = settings, model, seed
        self._begun: Counter[tuple[str, int]] = Counter()
        # The monitor checks the engines, as `monitor.on_alarm` says.
        self._arguments = {**task, "admin_key": admin_key, "check_engines": False}
        self._managers: dict[str, RolloutManager] = {}
        self._manager(settings)  # refuses a bad task before any engine starts
        self._loop = EventLoopThread()
        self.pending: list[Rollout] = []
        """The rollouts that have begun and have not been collected, oldest first."""

    def _manager(self, settings: RolloutSettings) -> RolloutManager:
        key = repr(settings)
        if key not in self._managers:
            self._managers[key] = RolloutManager(self._model, settings, **self._arguments)
        return self._managers[key]

    def _next_seed(self, purpose: str, version: int) -> int:
        """Returns a seed that no other rollout of the run has, and that a resumed run finds again.

        Each purpose counts apart, so that an evaluation does not change what is trained on.
        """
        step = version + len(self.pending) if purpose == _TRAINING else version
        self._begun[purpose, step] += 1
        return derived_seed(self._seed, purpose, step, self._begun[purpose, step])

    def start(
        self,
        urls: Sequence[str],
        prompts: list[Prompt],
        version: int,
        settings: RolloutSettings | None = None,
        samples: int | None = None,
        purpose: str = _TRAINING,
    ) -> Rollout:
        """Begins a rollout, which stays in `pending` until `end`."""
        manager = self._manager(settings or self._settings)
        seed = self._next_seed(purpose, version)
        rollout = Rollout(self._loop, manager, prompts, version, samples, seed)
        rollout.start(urls)
        self.pending.append(rollout)
        return rollout

    def oldest_unclaimed(self) -> Rollout:
        for rollout in self.pending:
            if not rollout.is_claimed:
                return rollout
        raise RolloutError("No rollout is under way. Call `submit` before `next_batch`.")

    def end(self, rollout: Rollout) -> None:
        rollout.cancel()
        self.pending = [other for other in self.pending if other is not rollout]

    def check_staleness(self, version: int) -> None:
        """Raises `RolloutError` if a sync to `version` would make a pending rollout too old."""
        oldest = min((rollout.version for rollout in self.pending), default=version)
        limit = self._settings.max_staleness
        if version - oldest > limit:
            raise RolloutError(
                f"A rollout that began in step {oldest} is still to be collected, and this sync "
                f"would make its tokens {version - oldest} weight versions old. Wait for its batch "
                f"first, or raise rollout.max_staleness from {limit}. Nothing was synced."
            )

    def close(self) -> None:
        """Cancels what is under way, and ends the Ray workers and the event loop."""
        while self.pending:
            self.pending.pop().cancel()
        for manager in self._managers.values():
            manager.close()
        self._loop.close()
