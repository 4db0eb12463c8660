"""Takes the draft's features from a Hugging Face policy's forward passes over batches."""

import time

from torch import Tensor

from draft.capture.hf import ForwardPass, HuggingFaceTarget
from draft.windows import WindowChooser
from rollout import Trajectory
from specroll.trainer.batch import Batch
from specroll.trainer.draft_learner import DraftLearner
from specroll.trainer.part import Part


class Capture:
    """A forward-pass callback that measures the log-probs, and gives `learner` windows of episodes.

    It takes each episode from the policy's first pass over it, whichever of the session's batches
    it is in. It ignores passes over other data, and those with adapters off.
    """

    def __init__(
        self,
        batch: Batch,
        target: HuggingFaceTarget,
        max_tokens: int,
        learner: DraftLearner | None,
    ) -> None:
        self._batch, self._target, self._learner = batch, target, learner
        self._max_tokens = max_tokens
        self._windows: dict[Batch, dict[Trajectory, Tensor]] = {}
        self._seen: set[Trajectory] = set()
        self.saw_a_part = False

    def _windows_of(self, batch: Batch) -> dict[Trajectory, Tensor]:
        if batch not in self._windows:
            episodes = batch.trajectories
            chooser: WindowChooser[Trajectory] = WindowChooser(self._max_tokens, len(episodes))
            for episode in episodes:
                sampled = episode.sampled_positions
                chooser.offer(episode, sampled[-1] + 1, sampled[0])
            self._windows[batch] = chooser.kept
        return self._windows[batch]

    def without_room(self) -> set[Trajectory]:
        """Returns the episodes of the batches that were seen, for which there was no room."""
        episodes = {episode for batch in self._windows for episode in batch.trajectories}
        return episodes.difference(*self._windows.values())

    def _find(self, input_ids: Tensor) -> tuple[Batch, Part] | None:
        for batch in dict.fromkeys([self._batch, *self._batch._related]):
            for part in batch._parts:
                own = part.inputs["input_ids"]
                is_new = own.shape == input_ids.shape and self._seen.isdisjoint(part.trajectories)
                if is_new and own.to(input_ids.device).equal(input_ids):
                    return batch, part
        return None

    def __call__(self, forward: ForwardPass) -> None:
        if not (found := self._find(forward.input_ids)):
            return
        (batch, part), self.saw_a_part = found, True
        if batch._meter and batch._meter.adapters_are_off:
            return
        started = time.perf_counter()  # the comparison of ids has waited for any GPU
        self._seen.update(part.trajectories)
        if self._learner:
            self._learner.keep(part._features(forward, self._windows_of(batch)))
            self._learner.upkeep_s += time.perf_counter() - started
        part._measure(forward, self._target.head)
        batch._capture_s += time.perf_counter() - started
