"""Distils the target's sampling distribution into a draft."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draft.accept import RULES
from draft.base import BaseDraft, Objective, TargetWeights
from draft.drafting import LossConfig
from draft.features import Features
from draft.training.replicas import Replicas
from specroll_core.proposal import GATE_TENSOR
from specroll_core.vocab import VocabMap

SEQUENCES_PER_UPDATE = 4
# So that an update on long sequences takes about as long as one on short ones. A CPU's time grows
# with the batch, so it gains more from many small updates.
_ANCHORS_PER_SEQUENCE = {"cpu": 128, "cuda": 512}
_ANCHORS_PER_SCORE = 2048
# Scored anchors come in runs, because each verify step starts where the last one ended.
_SCORED_RUN = 64
_GATE_RATE = 20
"""The gate learns this many times as fast as the network, since its few weights are large."""
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Score:
    """A draft's loss and accept length on a set of sequences."""

    loss: float | None
    """The first step's cross-entropy. None if no token was scored or it is not finite."""
    accept_length: float
    """The accept length under the engines' rule."""
    by_rule: dict[str, float]
    """The accept length under each rule, by its name."""


class DraftTrainer:
    """Holds a trainable copy of a draft and its optimizer.

    With a `group`, `update` and `score` are collective, and the ranks' weights stay identical.
    """

    def __init__(
        self,
        draft: BaseDraft,
        target: TargetWeights,
        loss_config: LossConfig,
        *,
        seed: int = 0,
        group: Any = None,
    ) -> None:
        self.config, self._type = draft.config, type(draft)
        self.vocab = draft.vocab
        self.replicas = Replicas(group, target.head.device)
        self._target = target
        self._loss_config = loss_config
        self._random = random.Random(seed)
        self._model = draft.network(target.head.device, copy=True)
        self._trained = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        groups = [
            {"params": [parameter], "scale": _GATE_RATE if name == GATE_TENSOR else 1}
            for name, parameter in self._trained.items()
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    def _objective(self) -> Objective:
        """Returns a new one each time, because the target's head changes as it trains."""
        return self._type.objective(self._model, self.vocab, self._target, self._loss_config)

    def choose(self, pool: Sequence[Features], count: int = SEQUENCES_PER_UPDATE) -> list[Features]:
        """Returns up to `count` sequences from `pool`, at random and without replacement."""
        return self._random.sample(pool, min(len(pool), count))

    def update(self, sequences: Sequence[Features], learning_rate: float) -> float | None:
        """Takes one optimizer step on some anchors of each sequence.

        Returns the loss. If there is no loss, or it or the gradient is not finite, skips the step
        and returns None.
        """
        objective = self._objective()
        sums = torch.zeros(2, device=self.replicas.device)
        max_anchors = _ANCHORS_PER_SEQUENCE.get(sums.device.type, 512)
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
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate * group["scale"]
            self._optimizer.step()
        self._optimizer.zero_grad()
        return float(loss / weight) if is_finite else None

    def score(self, sequences: Sequence[Features], draft: BaseDraft | None = None) -> Score:
        """Scores `draft`, or else the weights in training. Both get the same anchors."""
        replay = draft.replay(self._target, self._loss_config) if draft else self._objective()
        sizes = [len(features.anchors) for features in sequences]
        stride = 1 + sum(sizes) // _ANCHORS_PER_SCORE
        is_scored = (torch.arange(sum(sizes)) // _SCORED_RUN % stride == 0).split(sizes)
        drafting = self._loss_config.drafting
        histograms, sums = torch.zeros(len(RULES), drafting.steps + 1), torch.zeros(2)
        for features, chosen in zip(sequences, is_scored, strict=False):
            if chosen.any():
                measured, losses = replay.measure(features, features.anchors[chosen])
                histograms += torch.tensor([measured[name] for name in RULES])
                sums += torch.tensor([float(losses.sum()), len(losses)])
        histograms, (loss, count) = self.replicas.sum(histograms), self.replicas.sum(sums).tolist()
        accepted = histograms @ torch.arange(float(histograms.shape[1]))
        lengths = 1 + (accepted / histograms.sum(1)).nan_to_num(0.0)
        by_rule = dict(zip(RULES, lengths.tolist(), strict=True))
        mean_loss = loss / count if count and math.isfinite(loss) else None
        return Score(mean_loss, by_rule[drafting.rule.name], by_rule)

    def snapshot(self, version: int) -> BaseDraft:
        """Returns a CPU copy of the weights in training, as a draft with `version`."""
        weights = {name: t.to("cpu", copy=True) for name, t in self._model.state_dict().items()}
        return self._type(self.config, weights, self.vocab, version)

    def remap(self, vocab: VocabMap) -> None:
        """Switches to the vocabulary `vocab`, which must have the same size."""
        self._objective().remap(vocab, self._optimizer)
        self.vocab = vocab

    def return_to(self, draft: BaseDraft) -> None:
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
        weights = self._model.state_dict()
        for name in weights:
            if name != GATE_TENSOR or f"weights.{name}" in state:  # which not every state has
                weights[name] = state[f"weights.{name}"]
        self._model.load_state_dict(weights)
        self._optimizer.state.clear()
        for name, parameter in self._trained.items():
            if f"step.{name}" in state:
                moments = {kind: state[f"{kind}.{name}"] for kind in ("step", *_MOMENTS)}
                self._optimizer.state[parameter] = {
                    k: t.to(parameter.device, copy=True) for k, t in moments.items()
                }
        self.vocab = VocabMap(state["token_ids"].clone(), self.vocab.target_size)
        self._random.setstate((self._random.VERSION, tuple(state["random"].tolist()), None))
