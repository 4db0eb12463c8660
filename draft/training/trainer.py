"""Distils the target's sampling distribution into a draft."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draft.capture.hf import TargetWeights
from draft.eagle3.checkpoint import Draft
from draft.eagle3.loss import Objective
from draft.eagle3.model import Eagle3
from draft.eagle3.replay import Replay
from draft.eagle3.unroll import LossConfig
from draft.features import Features
from draft.training.replicas import Replicas
from specroll_core.model_config import HEAD
from specroll_core.vocab import VocabMap

SEQUENCES_PER_UPDATE = 4
# So that an update on long sequences takes about as long as one on short ones. A CPU's time grows
# with the batch, so it gains more from many small updates.
_ANCHORS_PER_SEQUENCE = {"cpu": 128, "cuda": 512}
_ANCHORS_PER_SCORE = 2048
# Scored anchors come in runs, because each verify step starts where the last one ended.
_SCORED_RUN = 64
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Score:
    """A draft's loss and accept length on a set of sequences."""

    loss: float | None
    """The first step's cross-entropy. None if no token was scored or it is not finite."""
    accept_length: float
    """`greedy` or `rejection`, whichever is the engines' rule."""
    greedy: float
    """The accept length of the draft's likeliest tokens, as a chain or as a tree."""
    rejection: float
    """The accept length under rejection sampling."""


class DraftTrainer:
    """Holds a trainable copy of a draft and its optimizer.

    With a `group`, `update` and `score` are collective, and the ranks' weights stay identical.
    """

    def __init__(
        self,
        draft: Draft,
        target: TargetWeights,
        loss_config: LossConfig,
        *,
        seed: int = 0,
        group: Any = None,
    ) -> None:
        self.config = draft.config
        self.vocab = draft.vocab
        self.replicas = Replicas(group, target.head.device)
        self._target = target
        self._loss_config = loss_config
        self._random = random.Random(seed)
        self._model = Eagle3.from_weights(
            draft.config, draft.weights, target.head.device, copy=True
        )
        self._trained = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self._trained.values(), betas=(0.9, 0.95), weight_decay=0.0, fused=True
        )

    def choose(self, pool: Sequence[Features], count: int = SEQUENCES_PER_UPDATE) -> list[Features]:
        """Returns up to `count` sequences from `pool`, at random and without replacement."""
        return self._random.sample(pool, min(len(pool), count))

    def update(
        self,
        sequences: Sequence[Features],
        learning_rate: float,
        max_anchors: int | None = None,
    ) -> float | None:
        """Takes one optimizer step on up to `max_anchors` anchors of each sequence.

        Returns the loss. If there is no loss, or it or the gradient is not finite, skips the step
        and returns None.
        """
        # A new one each time, because the target's head changes as it trains.
        objective = Objective(self._model, self.vocab, self._target, self._loss_config)
        sums = torch.zeros(2, device=self.replicas.device)
        max_anchors = max_anchors or _ANCHORS_PER_SEQUENCE.get(sums.device.type, 512)
        for features in sequences:
            if anchors := features.anchors.tolist():
                chosen = self._random.sample(anchors, min(len(anchors), max_anchors))
                sums += objective.backward(features, torch.tensor(chosen))
        loss, weight = self.replicas.sum(sums)
        for parameter in self._trained.values():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.replicas.sum(gradient).div_(weight)
        is_finite = (torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0) + loss).isfinite()
        if is_finite:
            self._optimizer.param_groups[0]["lr"] = learning_rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        return float(loss / weight) if is_finite else None

    def score(self, sequences: Sequence[Features], draft: Draft | None = None) -> Score:
        """Scores `draft`, or else the weights in training. Both get the same anchors."""
        replay = (
            Replay.of(draft, self._target, self._loss_config)
            if draft
            else Replay(self._model, self.vocab, self._target, self._loss_config)
        )
        sizes = [len(features.anchors) for features in sequences]
        stride = 1 + sum(sizes) // _ANCHORS_PER_SCORE
        is_scored = (torch.arange(sum(sizes)) // _SCORED_RUN % stride == 0).split(sizes)
        histograms, sums = torch.zeros(2, self._loss_config.drafting.steps + 1), torch.zeros(2)
        for features, chosen in zip(sequences, is_scored, strict=False):
            if chosen.any():
                *by_rule, losses = replay.measure(features, features.anchors[chosen])
                histograms += torch.tensor(by_rule)
                sums += torch.tensor([float(losses.sum()), len(losses)])
        histograms, (loss, count) = self.replicas.sum(histograms), self.replicas.sum(sums).tolist()
        accepted = histograms @ torch.arange(float(histograms.shape[1]))
        greedy, rejection = (1 + (accepted / histograms.sum(1)).nan_to_num(0.0)).tolist()
        return Score(
            loss / count if count and math.isfinite(loss) else None,
            rejection if self._loss_config.drafting.rejection_sampling else greedy,
            greedy,
            rejection,
        )

    def snapshot(self, version: int) -> Draft:
        """Returns a CPU copy of the weights in training, as a `Draft` with `version`."""
        weights = {name: t.to("cpu", copy=True) for name, t in self._model.state_dict().items()}
        return Draft(self._model.config, weights, self.vocab, version)

    @torch.no_grad()
    def remap(self, vocab: VocabMap) -> None:
        """Switches the head to the vocabulary `vocab`, which must have the same size.

        Tokens that stay keep their rows and Adam moments. New ones start from the target's head.
        """
        head, device = self._trained[HEAD], self.replicas.device
        old_rows = self.vocab.rows_of(vocab.token_ids).to(device)
        new = old_rows < 0
        targets = self._target.head[vocab.token_ids.to(device)[new]].float()
        # The target's rows do not fit a draft with another hidden size.
        starts = head.mean(0) if self._model.config.has_own_embedding else targets
        changes = [(head, starts)]
        if state := self._optimizer.state.get(head):
            # Adam's bias correction has worn off, so a zero second moment would cause a huge step.
            changes += [
                (state["exp_avg"], head.new_zeros(())),
                (state["exp_avg_sq"], state["exp_avg_sq"].mean(0)),
            ]
        for tensor, start in changes:
            tensor.copy_(tensor[old_rows])
            tensor[new] = start
        self.vocab = vocab

    def return_to(self, draft: Draft) -> None:
        """Resets the weights and the vocabulary to those of `draft`, and clears the optimizer."""
        self._model.load_state_dict(draft.weights)
        self._optimizer.state.clear()
        self.vocab = draft.vocab

    def state(self) -> dict[str, Tensor]:
        """Returns the weights, vocabulary, optimizer state and random state as named tensors."""
        state = {f"weights.{name}": t for name, t in self._model.state_dict().items()}
        for name, parameter in self._trained.items():
            state |= {
                f"{kind}.{name}": t for kind, t in self._optimizer.state.get(parameter, {}).items()
            }
        _, words, _ = self._random.getstate()
        return state | {"token_ids": self.vocab.token_ids, "random": torch.tensor(words)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restores what `state` returned."""
        self._model.load_state_dict(
            {name: state[f"weights.{name}"] for name in self._model.state_dict()}
        )
        self._optimizer.state.clear()
        for name, parameter in self._trained.items():
            if f"step.{name}" in state:
                moments = {kind: state[f"{kind}.{name}"] for kind in ("step", *_MOMENTS)}
                self._optimizer.state[parameter] = {
                    k: t.to(parameter.device, copy=True) for k, t in moments.items()
                }
        self.vocab = VocabMap(state["token_ids"].clone(), self.vocab.target_size)
        self._random.setstate((self._random.VERSION, tuple(state["random"].tolist()), None))
