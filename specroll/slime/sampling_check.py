"""Checks the engines' sampling under slime, on some tokens of each sample: the engines' side."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from specroll.slime import framework, samples, shared_store
from specroll.slime.settings import GENERATE, Chain, uses
from specroll.slime.shared_store import SAMPLING, ScoreRequest, Scores
from specroll.trainer.sampling_bias import Tally, stride_for, tallies

_FILTER_FLAGS = (
    "dynamic_sampling_filter_path",
    "rollout_sample_filter_path",
    "partial_rollout",
    "sglang_enable_deterministic_inference",  # under which all groups share their seeds
)
_FEWEST_GROUPS_KEPT, _MOST_EPISODES_KEPT = 0.01, 0.5


@dataclass(frozen=True)
class _Sample:
    key: bytes
    log_probs: dict[int, float]
    """The engine's, at the positions that are read."""
    is_current: bool


@dataclass(frozen=True)
class _Batch:
    samples: list[_Sample]
    stride: int
    sampled_episodes: float
    scores: Scores = field(default_factory=dict)

    def seen(self) -> list[_Sample]:
        return [s for s in self.samples if all((s.key, at) in self.scores for at in s.log_probs)]

    def tally(self) -> Tally:
        """Samples with the same tokens each count, or the likeliest ones would count too little."""
        seen = self.seen()
        read = [(n, s, at) for n, s in enumerate(seen) for at in s.log_probs]
        each = tallies(
            torch.tensor([self.scores[s.key, at] for _, s, at in read]).view(-1, 3),
            torch.tensor([s.log_probs[at] for _, s, at in read]),
            torch.tensor([s.is_current for _, s, _ in read], dtype=torch.bool),
            torch.tensor([n for n, _, _ in read], dtype=torch.long),
            len(seen),
            self.stride,
        )
        return sum(each, Tally(sampled_episodes=self.sampled_episodes))


class SamplingCheck:
    """Has the trainer's first step on a batch compare surprisal with entropy."""

    def __init__(self, args: Namespace, chain: Chain) -> None:
        self._args = args
        function = framework.rollout_function(args, chain, evaluation=False)
        self.settings_are_known = function.startswith(f"{framework.package(args)}.") and (
            uses(args, GENERATE) or not getattr(args, GENERATE, None)
        )
        """Whether samples follow slime's flags, as those of a user's own function need not."""
        self._never_rests = framework.never_rests(args, chain)
        self._kept_share = 1.0
        if self._may_filter():  # slime does not say how much, and drops whole groups
            of_groups = _FEWEST_GROUPS_KEPT ** (1 / args.n_samples_per_prompt)
            self._kept_share = min(of_groups, _MOST_EPISODES_KEPT)
        self._batches: dict[int, _Batch] = {}
        SAMPLING.take_all()  # which are a failed job's

    def _may_filter(self) -> bool:
        args = self._args
        return (
            not self.settings_are_known
            or self._never_rests
            or any(getattr(args, name, None) for name in _FILTER_FLAGS)
            or (getattr(args, "over_sampling_batch_size", None) or 0) > args.rollout_batch_size
        )

    def request(self, rollout_id: int, finished: Sequence[Any], version: int | None) -> None:
        """Asks for the samples of the first step. `version` is the trainer's, on the engines."""
        first = finished[: getattr(self._args, "global_batch_size", None)]
        sound = [one for one in first if one.rollout_log_probs and not samples.has_failed(one)]
        sampled = list(map(samples.sampled_positions, sound))
        stride = stride_for(sum(map(len, sampled)))
        # A request that spans a push may name only its last version.
        may_be_current = self.settings_are_known and not self._never_rests
        chosen = []
        positions: dict[bytes, set[int]] = {}
        for number, (sample, own) in enumerate(zip(sound, sampled, strict=True)):
            if len(sample.rollout_log_probs) != sample.response_length:
                continue
            key, length = shared_store.key_of(sample.tokens), len(sample.tokens)
            read = own[(number + rollout_id) % stride :: stride]
            positions.setdefault(key, set()).update(read)
            is_current = set(framework.versions_of(sample)) == {str(version)}
            log_probs = {at: float(sample.rollout_log_probs[at - length]) for at in read}
            chosen.append(_Sample(key, log_probs, is_current and may_be_current))
        self._batches[rollout_id] = _Batch(chosen, stride, len(first) / self._kept_share)
        wanted = {key: sorted(own) for key, own in positions.items() if own}
        SAMPLING.ask(ScoreRequest(rollout_id, wanted, is_raw=False))

    def take(self, rollout_id: int) -> Tally:
        """Returns the tally of the batches that the trainer has finished since the last call."""
        for batch_id, scores in SAMPLING.take_all().items():
            if batch_id in self._batches:
                self._batches[batch_id].scores.update(scores)
        total = Tally()
        for batch_id, batch in list(self._batches.items()):
            # An asynchronous trainer may be in the middle of the last batch.
            if batch_id < rollout_id - 1 or len(batch.seen()) == len(batch.samples):
                total += self._batches.pop(batch_id).tally()
        return total
