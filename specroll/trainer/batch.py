"""An iteration's episodes, in the form that a training loop needs."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from draft.capture.hf import ForwardPass
from draft.features import Features
from draft.masks import TokenMasks
from rollout import RolloutError, Trajectory
from specroll.trainer.packing import BatchPacker


class Part:
    """A micro-batch: the episodes for one forward pass. `Batch.split` makes these.

    Apart from `inputs`, its tensors are flat, with one entry per sampled token, in order.

    Attributes:
        trajectories: The episodes.
        inputs: The keyword arguments for the policy's forward pass, on its device.
        trajectory_index: For each token, the index of its episode in `trajectories`.
        rollout_log_probs: The engine's log-prob of each token.
        advantages: For each token, its episode's reward, standardised within its group.
    """

    def __init__(
        self,
        trajectories: Sequence[Trajectory],
        advantages: Sequence[float],
        packer: BatchPacker,
        temperature: float,
    ) -> None:
        self.trajectories = list(trajectories)
        self._temperature = temperature
        self._seen_gaps: list[float] = []
        self._sampled = [torch.tensor(episode.sampled_positions) for episode in trajectories]
        self._packed = packer.pack([episode.tokens for episode in trajectories], self._sampled)
        self._masks = TokenMasks.concat([episode.masks for episode in trajectories])
        self.inputs: dict[str, Any] = self._packed.inputs
        device = self.inputs["input_ids"].device

        index, tokens, log_probs = [], [], []
        for number, episode in enumerate(trajectories):
            response = episode.tokens[-episode.response_length :]
            for token, is_sampled, log_prob in zip(
                response, episode.loss_mask, episode.rollout_log_probs, strict=True
            ):
                if is_sampled:
                    index.append(number)
                    tokens.append(token)
                    log_probs.append(log_prob)
        self._tokens = torch.tensor(tokens, device=device)
        self.trajectory_index = torch.tensor(index, device=device)
        self.rollout_log_probs = torch.tensor(log_probs, device=device)
        self.advantages = torch.tensor(advantages, device=device)[self.trajectory_index]

    def log_probs(self, logits: Tensor) -> Tensor:
        """Computes the policy's log-probs of the sampled tokens.

        It uses the engine's temperature and grammar masks, without which they would not match
        `rollout_log_probs`.

        Args:
            logits: The policy's logits for this part's `inputs`.

        Returns:
            One log-prob per sampled token, with gradients.

        Raises:
            ValueError: The shape of `logits` does not match this part.
        """
        expected = self._packed.logits_shape
        if logits.shape[:-1] != expected:
            raise ValueError(
                f"These logits have shape {tuple(logits.shape)}, which does not begin with "
                f"{expected}. Pass `model(**part.inputs).logits` of this same part."
            )
        log_probs = self._log_probs(logits, torch.arange(len(self._tokens)))
        self._seen_gaps = (
            self._seen_gaps or (log_probs.detach() - self.rollout_log_probs).abs().tolist()
        )
        return log_probs

    def _log_probs(self, logits: Tensor, chosen: Tensor) -> Tensor:
        scoring = logits.flatten(0, 1)[self._packed.logit_rows[chosen], : self._packed.vocab_size]
        return self._masks.take(chosen).log_probs(scoring, self._tokens[chosen], self._temperature)

    def _log_prob_gaps(self, logits: Tensor) -> list[float]:
        """Returns the absolute difference between trainer and engine log-prob, for each token.

        It works on a few rows at a time, because all of the policy's activations are still in
        memory.
        """
        pieces = torch.arange(len(self._tokens)).split(256)
        log_probs = torch.cat([self._log_probs(logits, piece) for piece in pieces])
        return (log_probs - self.rollout_log_probs).abs().tolist()

    def _features(self, forward: ForwardPass) -> list[Features]:
        each = zip(self._packed.rows, self._sampled, self.trajectories, strict=True)
        return [forward.features(rows, sampled, episode.masks) for rows, sampled, episode in each]


def _group_advantages(group: Sequence[Trajectory]) -> list[float]:
    rewards = [episode.reward for episode in group if episode.reward is not None]
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]


class Batch:
    """One data-parallel rank's share of a rollout. `Session.rollout` returns it.

    Attributes:
        groups: The episodes that did not fail, grouped by prompt. Empty groups are left out.
        failed: The episodes that failed, which are not trained on.
    """

    def __init__(
        self,
        groups: list[list[Trajectory]],
        packer: BatchPacker,
        temperature: float,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """Takes the share of data-parallel rank `rank` from all ranks' `groups`."""
        groups = sorted(groups, key=lambda group: all(episode.error for episode in group))
        self._shares = [
            sum(not e.error for group in groups[r::ranks] for e in group) for r in range(ranks)
        ]
        if not all(self._shares):
            raise RolloutError("Too many episodes failed to give each data-parallel rank one.")
        groups = groups[rank::ranks]
        scored = ([episode for episode in group if episode.error is None] for group in groups)
        self.groups = [group for group in scored if group]
        self.failed = [episode for group in groups for episode in group if episode.error]
        self._packer = packer
        self._temperature = temperature
        self._parts: list[Part] = []
        self._capture_s = 0.0

    @property
    def trajectories(self) -> list[Trajectory]:
        """The episodes of all groups, in order."""
        return [episode for group in self.groups for episode in group]

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that the policy sampled in `trajectories`."""
        return sum(sum(episode.loss_mask) for episode in self.trajectories)

    def split(self, size: int) -> list[Part]:
        """Splits the episodes into micro-batches, with rewards standardised within each group.

        Args:
            size: The most episodes in a part. Every rank must get the same number of parts, so a
                part can be larger if another rank has very few episodes.

        Returns:
            The parts, which cover `trajectories` in order.

        Raises:
            ValueError: `size` is less than 1.
        """
        if size < 1:
            raise ValueError(f"A part needs at least one episode, not {size}.")
        episodes = self.trajectories
        advantages = [value for group in self.groups for value in _group_advantages(group)]
        edges = [*range(0, len(episodes), size), len(episodes)]
        if len(set(self._shares)) > 1:  # ranks that made unequal numbers of passes would hang
            count = min(-(-max(self._shares) // size), *self._shares)
            edges = [len(episodes) * number // count for number in range(count + 1)]
        parts = [
            Part(episodes[start:stop], advantages[start:stop], self._packer, self._temperature)
            for start, stop in pairwise(edges)
        ]
        self._parts += parts
        return parts


class Capture:
    """A forward-pass callback that passes the features of a batch's episodes to `keep`.

    It takes each episode from the first pass over it, and ignores passes over other data.
    """

    def __init__(self, batch: Batch, keep: Callable[[list[Features]], None]) -> None:
        self._batch = batch
        self._keep = keep
        self._unseen = set(batch.trajectories)
        self.logprob_gaps: list[float] = []

    def __call__(self, forward: ForwardPass) -> None:
        for part in self._batch._parts:
            input_ids = part.inputs["input_ids"].to(forward.input_ids.device)
            if self._unseen.issuperset(part.trajectories) and input_ids.equal(forward.input_ids):
                started = time.perf_counter()  # the comparison above has waited for any GPU
                self._unseen.difference_update(part.trajectories)
                self._keep(part._features(forward))
                self.logprob_gaps += part._log_prob_gaps(forward.logits)
                self._batch._capture_s += time.perf_counter() - started
                return
