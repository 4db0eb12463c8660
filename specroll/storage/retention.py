"""Decides which of a run's checkpoints are kept."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean

from rollout.metrics import HELD_OUT_REWARD_PATTERN, STEP_KEY
from specroll.storage.checkpoints import complete_checkpoints, remove

_HELD_OUT_KEY = re.compile(HELD_OUT_REWARD_PATTERN)
_SMOOTHING = 0.3


class Retention:
    """Keeps the newest `keep` checkpoints, the best, and the last before a divergence or collapse.

    Checkpoint N holds the policy that samples iteration N, so how good it is shows only after it
    is written. With overlapping rollouts it shows up to `staleness` iterations later still.
    """

    def __init__(self, folder: Path, keep: int, sound_step: int, staleness: int = 0) -> None:
        self._folder, self._keep, self._staleness = folder, keep, staleness
        self._sound_step = sound_step
        self._low_since: int | None = None
        self._evaluations: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._smoothed: dict[int, float] = {}
        self._level: float | None = None

    def observe(self, row: Mapping[str, float], low_since: int | None) -> None:
        """Takes an iteration's metrics, and the step at which a collapse may have begun."""
        step, self._low_since = int(row[STEP_KEY]), low_since
        for key in filter(_HELD_OUT_KEY.fullmatch, row):
            self._evaluations[key][step] = row[key]
        if "rollout/reward" in row:
            reward = row["rollout/reward"]
            level = reward if self._level is None else self._level
            self._level = level + _SMOOTHING * (reward - level)
            self._smoothed[step - self._staleness] = self._level

    @property
    def held_out(self) -> dict[int, float]:
        """The mean reward of the most frequent evaluations, by step. Others are not comparable."""
        most = max(self._evaluations.values(), key=len, default={})
        alike = [one for one in self._evaluations.values() if one.keys() == most.keys()]
        return {step: fmean(one[step] for one in alike) for step in most}

    def _by_step(self) -> dict[int, Path]:
        return {int(path.name): path for path in complete_checkpoints(self._folder)}

    def _best_by(self, scores: Mapping[int, float]) -> Path | None:
        found = self._by_step()
        scored = [(scores[step], step) for step in found if step in scores]
        return found[max(scored)[1]] if scored else None

    @property
    def best(self) -> Path | None:
        """The checkpoint with the highest held-out reward, or else smoothed training reward."""
        return self._best_by(self.held_out) or self._best_by(self._smoothed)

    def _newest_up_to(self, last: int) -> Path | None:
        earlier = [path for step, path in self._by_step().items() if step <= last]
        return earlier[-1] if earlier else None

    @property
    def before_collapse(self) -> Path | None:
        """The last checkpoint from before the reward fell, while it is low."""
        if self._low_since is None:
            return None
        return self._newest_up_to(self._low_since - self._staleness - 1)

    def prune(self, sound_step: int = -1) -> None:
        """Deletes what need not be kept. `sound_step` is an iteration whose numbers were finite."""
        self._sound_step = max(self._sound_step, sound_step - self._staleness)
        found = self._by_step()
        first_unjudged = max(found, default=0) - self._staleness
        old = {found[step] for step in list(found)[: -self._keep] if step < first_unjudged}
        for path in old - {self._newest_up_to(self._sound_step), self.best, self.before_collapse}:
            remove(path)

    def advice(self) -> Iterator[str]:
        """Yields sentences that name the best checkpoint, and the last before a collapse."""
        if self.best:
            measure = "held-out" if self._best_by(self.held_out) else "smoothed training"
            yield f"The checkpoint with the best {measure} reward is {self.best}."
        if self.before_collapse:
            yield f"The last from before the reward fell is {self.before_collapse}."

    def set_aside_unsound(self) -> str:
        """Renames the later checkpoints, and returns a sentence on where a resume would begin."""
        for step, path in self._by_step().items():
            if step > self._sound_step:
                path.rename(tempfile.mkdtemp(prefix=f"diverged-{path.name}-", dir=self._folder))
        if sound := self._newest_up_to(self._sound_step):
            return f"The last sound checkpoint is {sound}, and a resume begins there."
        return "No checkpoint is from before the policy diverged, so a resume begins anew."
