"""Distils the target's sampling distribution into a draft."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draft.checkpoint import Draft
from draft.features import Features
from draft.model import Eagle3
from draft.target import Target

# A later draft token counts only if the earlier ones were accepted.
_STEP_DECAY = 0.8
_SEQUENCES_PER_UPDATE = 4
# Bounds the attention scores, which are anchors x tokens.
_MAX_ANCHORS = 512


class DraftTrainer:
    """Trains over `steps` draft tokens at once, as the engine will run them."""

    def __init__(
        self, draft: Draft, target: Target, *, steps: int, temperature: float, seed: int = 0
    ) -> None:
        self._published = draft
        self._target = target
        self._steps = steps
        self._temperature = temperature
        self._random = random.Random(seed)
        self._device = target.head.device
        self._token_ids = draft.vocab.token_ids.to(self._device)
        self._in_vocab = draft.vocab.t2d.to(self._device)
        with torch.device("meta"):
            self._model = Eagle3(draft.config)
        self._model.to_empty(device=self._device).load_state_dict(draft.weights)
        self._optimizer = torch.optim.AdamW(
            self._model.parameters(), betas=(0.9, 0.95), weight_decay=0.0, fused=True
        )

    @torch.enable_grad()
    def update(self, pool: Sequence[Features], learning_rate: float) -> float | None:
        """One optimizer step on a few sequences of `pool`, which need anchors.

        Returns the loss, or None if the step was dropped because its gradient was not finite.
        """
        chosen = self._random.sample(pool, min(len(pool), _SEQUENCES_PER_UPDATE))
        head = self._target.head[self._token_ids].float()
        sums = torch.stack([self._weighted_loss(features, head) for features in chosen]).sum(0)
        loss = sums[0] / sums[1].clamp(min=1e-6)
        self._optimizer.zero_grad()
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0).isfinite():
            return None
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        return loss.item()

    def publish(self) -> Draft:
        """The current weights as the next version."""
        weights = {name: t.to("cpu", copy=True) for name, t in self._model.state_dict().items()}
        self._published = replace(
            self._published, weights=weights, version=self._published.version + 1
        )
        return self._published

    @torch.no_grad()
    def expected_accepts(self, features: Features, new_tokens: int) -> list[int]:
        """Draft tokens accepted in each verify step, had an engine decoded `features` greedily.

        The engine stops at `new_tokens`; `features` must go on for `steps` tokens beyond that.
        """
        anchors = features.anchors[: new_tokens - 1]
        proposed = self._token_ids[self._logits(features, anchors).argmax(-1)].cpu()
        runs = (proposed == features.tokens[self._predicted(anchors)]).cumprod(0).sum(0).tolist()
        accepts, index = [], 0
        while index < len(runs):
            accepts.append(runs[index])
            index += runs[index] + 1
        return accepts

    def _predicted(self, anchors: Tensor) -> Tensor:
        """[steps, anchors]: the position of the token that each draft step predicts."""
        return anchors + 2 + torch.arange(self._steps)[:, None]

    def _logits(self, features: Features, anchors: Tensor) -> Tensor:
        aux = features.aux.to(self._device, torch.float32)
        embeddings = self._target.embedding[features.tokens.to(self._device)].float()
        logits: Tensor = self._model(aux, embeddings, anchors.to(self._device), self._steps)
        return logits

    def _weighted_loss(self, features: Features, head: Tensor) -> Tensor:
        """The weighted sum of cross-entropies, and the sum of the weights."""
        anchors = features.anchors
        if len(anchors) > _MAX_ANCHORS:
            anchors = anchors[self._random.sample(range(len(anchors)), _MAX_ANCHORS)]
        row_at = torch.full((len(features.tokens) + self._steps,), -1)
        row_at[features.sampled] = torch.arange(len(features.sampled))
        rows = row_at[self._predicted(anchors)].to(self._device)

        # The engine doesn't mask the draft, so the draft has to learn the grammar from the teacher.
        scores = features.final.to(head) @ head.T / self._temperature
        forbidden = ~features.masks.allowed(self._token_ids)
        teacher = scores.masked_fill(forbidden, torch.finfo(scores.dtype).min).softmax(-1)

        # A chain ends at the end of a turn, and at a token that the draft cannot propose.
        proposable = self._in_vocab[features.tokens[features.sampled].to(self._device)]
        reached = ((rows >= 0) & proposable[rows]).cumprod(0)
        weights = reached * _STEP_DECAY ** torch.arange(self._steps, device=self._device)[:, None]
        losses = -(teacher[rows] * self._logits(features, anchors).log_softmax(-1)).sum(-1)
        return torch.stack([(losses * weights).sum(), weights.sum()])
