"""Matches the policy's forward passes to the episodes of a batch."""

from collections.abc import Callable

from draft.features import Features
from draft.target import ForwardPass
from specroll.batch import Batch


class Capture:
    """Takes each episode from the first pass over it, and ignores passes over other data."""

    def __init__(self, batch: Batch, keep: Callable[[list[Features]], None]) -> None:
        self._batch = batch
        self._keep = keep
        self._unseen = set(batch.trajectories)
        self.logprob_gaps: list[float] = []

    def __call__(self, forward: ForwardPass) -> None:
        for part in self._batch._parts:
            input_ids = part.inputs["input_ids"].to(forward.input_ids.device)
            if self._unseen.issuperset(part.trajectories) and input_ids.equal(forward.input_ids):
                self._unseen.difference_update(part.trajectories)
                self._keep(part._features(forward))
                self.logprob_gaps += part._log_prob_gaps(forward.logits)
                return
