"""Computes a draft's distillation loss and accept length, on one sequence at a time.

An anchor is a position at which drafting starts (see `draft.eagle3.model`). Anchors go through the
network a chunk at a time, and each chunk's backward pass runs before the next begins. Only the
context, which is a few vectors per token, grows with the sequence.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from draft.capture.hf import TargetWeights
from draft.checkpoint import Draft
from draft.eagle3.model import Context, Eagle3
from draft.features import Features
from draft.vocab import VocabMap

# A later draft token counts only if the earlier ones were accepted.
STEP_DECAY = 0.8
_ANCHORS_PER_CHUNK = {"cpu": 256, "cuda": 1024}
_CONTEXT_BLOCK = 2048


@dataclass(frozen=True)
class LossConfig:
    """The rollout settings that the loss must match, and its precision."""

    steps: int
    """The number of tokens that the engines draft per verify step."""
    temperature: float
    """The policy's sampling temperature."""
    dtype: torch.dtype | None = None
    """The dtype of matrix products. By default bfloat16 on a GPU, and float32 on a CPU."""


class _SoftCrossEntropy(torch.autograd.Function):
    """Computes the weighted sum of cross-entropies against the teacher's probabilities.

    It keeps one tensor of the logits' size for the backward pass, where autograd keeps three.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1, torch.float32)
        loss: Tensor = -(torch.linalg.vecdot(teacher, log_probs) * weights).sum()
        ctx.gradient = log_probs.exp_().sub_(teacher).mul_(weights[:, None]).to(logits.dtype)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient.mul_(scale), None, None


class Objective:
    """Computes the loss and the accepted tokens of a draft network against its target."""

    def __init__(
        self, model: Eagle3, vocab: VocabMap, target: TargetWeights, loss_config: LossConfig
    ) -> None:
        self._model = model
        self._loss_config = loss_config
        self._device = device = target.head.device
        self._dtype = loss_config.dtype or (
            torch.bfloat16 if device.type == "cuda" else torch.float32
        )
        self._in_vocab = vocab.t2d
        self._token_ids = vocab.token_ids.to(device)
        self._teacher_head = target.head[self._token_ids].to(self._dtype)
        has_own = model.config.has_own_embedding
        self._embedding = model.embed_tokens.weight if has_own else target.embedding

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens.to(self._device)].float()

    def _context(self, features: Features, length: int) -> Context:
        """Builds the context of the first `length` positions, in checkpointed blocks if long."""

        def block(start: int) -> Context:
            stop = min(start + _CONTEXT_BLOCK, length)
            aux = features.aux[start:stop].to(self._device).float()
            positions = torch.arange(start, stop, device=self._device)
            with self._autocast():
                return self._model.context(
                    aux, self._embed(features.tokens[start + 1 : stop + 1]), positions
                )

        if length <= _CONTEXT_BLOCK:
            return block(0)
        blocks = [
            checkpoint(block, start, use_reentrant=False, preserve_rng_state=False)
            for start in range(0, length, _CONTEXT_BLOCK)
        ]
        return Context(*map(torch.cat, zip(*blocks, strict=True)))

    def _predicted(self, features: Features, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the token that each step should propose, and its index in `features.sampled`.

        Both are [steps, anchors]. The index is -1 from where the chain leaves the policy's turn.
        """
        positions = anchors + 2 + torch.arange(self._loss_config.steps)[:, None]
        index_at = torch.full((len(features.tokens) + self._loss_config.steps,), -1)
        index_at[features.sampled] = torch.arange(len(features.sampled))
        in_turn = (index_at[positions] >= 0).cumprod(0).bool()
        tokens = features.tokens[positions.clamp(max=len(features.tokens) - 1)]
        return tokens, index_at[positions].where(in_turn, -1)

    def _teacher(self, features: Features, indices: Tensor) -> Tensor:
        """Returns the policy's sampling distribution, renormalised over the draft's vocabulary."""
        final = features.final[indices].to(self._teacher_head)
        scores = features.logit_transform.apply_((final @ self._teacher_head.T).float())
        scores.div_(self._loss_config.temperature)
        # The engine doesn't mask the draft, so the draft has to learn the grammar from the teacher.
        if not (masks := features.masks.take(indices)).allow_everything:
            scores.masked_fill_(~masks.allowed(self._token_ids), torch.finfo(scores.dtype).min)
        return scores.softmax(-1)

    def _chunk(
        self, features: Features, context: Context, anchors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the weighted loss, the sum of its weights, and each anchor's accepted tokens.

        Accepted tokens are counted only while gradients are disabled.
        """
        tokens, indices = self._predicted(features, anchors)
        # A chain also ends at a token that the draft cannot propose.
        reached = ((indices >= 0) & self._in_vocab[tokens]).cumprod(0)
        weights = (reached * STEP_DECAY ** torch.arange(len(reached))[:, None]).to(self._device)
        needed, rows = indices.clamp(min=0).unique(return_inverse=True)
        teacher = self._teacher(features, needed)
        read = torch.cat([features.tokens[anchors + 1][None], tokens[:-1]])
        with self._autocast():
            states = self._model(context, anchors.to(self._device), self._embed(read))
        loss, proposed = weights.new_zeros(()), []
        for state, row, weight in zip(states, rows.to(self._device), weights, strict=True):
            with self._autocast():
                logits = self._model.lm_head(state)
            loss = loss + _SoftCrossEntropy.apply(logits, teacher[row], weight)
            if not torch.is_grad_enabled():
                proposed.append(self._token_ids[logits.argmax(-1)].cpu())
        accepted = (
            (reached * (torch.stack(proposed) == tokens)).cumprod(0).sum(0)
            if proposed
            else reached[:0]
        )
        return loss, weights.sum(), accepted

    def _chunks(self, anchors: Tensor) -> Iterator[Tensor]:
        yield from anchors.sort().values.split(_ANCHORS_PER_CHUNK.get(self._device.type, 256))

    @torch.enable_grad()
    def backward(self, features: Features, anchors: Tensor) -> Tensor:
        """Accumulates the weighted loss's gradient, and returns [loss, sum of weights]."""
        context = self._context(features, int(anchors.max()) + 1)
        leaves = Context(*(tensor.detach().requires_grad_() for tensor in context))
        sums = torch.zeros(2, device=self._device)
        for chunk in self._chunks(anchors):
            loss, weight, _ = self._chunk(features, leaves, chunk)
            loss.backward()
            sums += torch.stack([loss.detach(), weight])
        torch.autograd.backward(context, [leaf.grad for leaf in leaves])
        return sums

    @torch.no_grad()
    def measure(self, features: Features, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the sums that `backward` does, and the accepted draft tokens at each anchor.

        The counts are in ascending order of anchor. No gradient is computed.
        """
        context = self._context(features, int(anchors.max()) + 1)
        found = [self._chunk(features, context, chunk) for chunk in self._chunks(anchors)]
        sums = torch.stack([torch.stack([loss, weight]) for loss, weight, _ in found]).sum(0)
        return sums, torch.cat([accepted for *_, accepted in found])

    def expected_accepts(self, features: Features, new_tokens: int) -> list[int]:
        """Predicts the draft tokens accepted in each verify step of a greedy decode.

        `features` holds the decoded sequence. The engine stops at `new_tokens`, and `features` must
        go on for `steps` tokens beyond that.
        """
        runs = self.measure(features, features.anchors[: new_tokens - 1])[1].tolist()
        accepts, index = [], 0
        while index < len(runs):
            accepts.append(runs[index])
            index += runs[index] + 1
        return accepts


def objective_of(draft: Draft, target: TargetWeights, loss_config: LossConfig) -> Objective:
    """Builds an `Objective` for measuring `draft`. It may share the weights, so don't train it."""
    model = Eagle3.from_weights(draft.config, draft.weights, target.head.device, copy=False)
    return Objective(model, draft.vocab, target, loss_config)
