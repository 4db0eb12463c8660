"""Runs a session's rollouts and evaluations, and keeps track of those that are under way."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollout import Prompt, RolloutError, RolloutManager, RolloutSettings
from rollout.task_checks import reward_functions
from specroll.asyncio_utils import EventLoopThread
from specroll.config.settings import EVALUATION_NAME, Config, evaluation_settings
from specroll.errors import ConfigError
from specroll.session.rollouts import Rollout


class SessionRollouts:
    """Holds the rollout managers, one for each distinct set of settings, and their event loop.

    `task` has the task's functions, as keyword arguments of `RolloutManager`.
    """

    def __init__(
        self, config: Config, model: Path, task: Mapping[str, Any], admin_key: str | None
    ) -> None:
        reward_functions(task["reward"], task["environment"], task["group_reward"])
        self._settings, self._model = config.rollout, model
        self._arguments = {**task, "admin_key": admin_key}
        self._managers: dict[str, RolloutManager] = {}
        self._manager(self._settings)  # refuses a bad task before any engine starts
        self._loop = EventLoopThread()
        self.pending: list[Rollout] = []
        """The rollouts that have begun and have not been collected, oldest first."""

    def _manager(self, settings: RolloutSettings) -> RolloutManager:
        if (key := repr(settings)) not in self._managers:
            self._managers[key] = RolloutManager(self._model, settings, **self._arguments)
        return self._managers[key]

    def evaluation_settings(self, name: str, changes: dict[str, Any]) -> RolloutSettings:
        if not re.fullmatch(EVALUATION_NAME, name):
            raise ConfigError(
                f"An evaluation's name has letters, digits, - and _, unlike {name!r}."
            )
        return evaluation_settings(self._settings, changes)

    def start(
        self,
        urls: Sequence[str],
        prompts: list[Prompt],
        version: int,
        settings: RolloutSettings | None = None,
        samples: int | None = None,
    ) -> Rollout:
        """Begins a rollout, which stays in `pending` until `forget`."""
        manager = self._manager(settings or self._settings)
        rollout = Rollout(
            self._loop,
            prompts,
            version,
            lambda engines, chosen, on_group: manager.rollout(
                engines,
                chosen,
                samples_per_prompt=samples,
                weight_version=str(version),
                on_group=on_group,
            ),
        )
        rollout.start(urls)
        self.pending.append(rollout)
        return rollout

    def claim(self, rollout: Rollout | None) -> Rollout:
        """Returns this rollout, or else the oldest that no call is waiting for, as one now is."""
        if not (rollout := rollout or next((r for r in self.pending if not r.is_claimed), None)):
            raise RolloutError("No rollout is under way. Call `submit` before `next_batch`.")
        rollout.is_claimed = True
        return rollout

    def forget(self, rollout: Rollout) -> None:
        self.pending = [other for other in self.pending if other is not rollout]

    def check_staleness(self, version: int) -> None:
        """Raises `RolloutError` if a sync to `version` would make a pending rollout too old."""
        oldest = min((rollout.version for rollout in self.pending), default=version)
        if version - oldest > (limit := self._settings.max_staleness):
            raise RolloutError(
                f"A rollout that began in step {oldest} is still to be collected, and this sync "
                f"would make its tokens {version - oldest} weight versions old. Wait for its batch "
                f"first, or raise rollout.max_staleness from {limit}. Nothing was synced."
            )

    def confine_to(self, serving: Collection[str]) -> None:
        for rollout in self.pending:
            rollout.confine_to(serving)

    def close(self) -> None:
        """Cancels what is under way, and ends the Ray workers and the event loop."""
        while self.pending:
            self.pending.pop().cancel()
        for manager in self._managers.values():
            manager.close()
        self._loop.close()
