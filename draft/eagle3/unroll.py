"""Runs a draft along one sequence of its target, for the loss and for the replay of drafting.

An anchor is a position at which drafting starts (see `draft.eagle3.model`). Anchors go through the
network a chunk at a time. Only the context, which is a few vectors per token, grows with the
sequence.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from draft.base import TargetWeights
from draft.drafting import LossConfig
from draft.eagle3.model import Branches, Context, Eagle3
from draft.features import Features
from specroll_core.vocab import VocabMap

_BRANCHES_PER_CHUNK = {"cpu": 256, "cuda": 1024}
_CONTEXT_BLOCK = 2048


class Chains(NamedTuple):
    """What the policy went on to sample from each anchor. Tensors are [steps, anchors]."""

    read: Tensor
    """The token that each step reads."""
    wanted: Tensor
    """The row of the draft's head for the token that each step should propose. It is -1 from where
    the chain leaves the policy's turn or the draft's vocabulary."""
    sampled: Tensor
    """The index of that token in `Features.sampled`, where `wanted` is not -1."""


class Unroller:
    """Holds a draft network, with the parts of its target that it needs to run on features."""

    def __init__(
        self, model: Eagle3, vocab: VocabMap, target: TargetWeights, loss_config: LossConfig
    ) -> None:
        self._model, self._target = model, target
        self._drafting, self._temperature = loss_config.drafting, loss_config.temperature
        self._device = device = target.head.device
        self._dtype = loss_config.dtype or (
            torch.bfloat16 if device.type == "cuda" else torch.float32
        )
        self._row_of = vocab.rows_of(torch.arange(vocab.target_size))
        self._token_ids = vocab.token_ids.to(device)
        self._teacher_head = target.head[self._token_ids].to(self._dtype)
        has_own = model.config.has_own_embedding
        self._embedding = model.embed_tokens.weight if has_own else target.embedding

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens.to(self._device)].float()

    def _chunks(self, anchors: Tensor, branches_each: int = 1) -> tuple[Tensor, ...]:
        size = _BRANCHES_PER_CHUNK.get(self._device.type, 256) // branches_each
        return tuple(anchors.sort().values.split(max(1, size)))

    def _context(self, features: Features, length: int) -> Context:
        """Builds the context of the first `length` positions, in checkpointed blocks if long."""

        def block(start: int) -> Context:
            stop = min(start + _CONTEXT_BLOCK, length)
            aux = features.aux[start:stop].to(self._device).float()
            positions = features._true_positions[start:stop].to(self._device)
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

    def _branches(self, features: Features, context: Context, anchors: Tensor) -> Branches:
        """Starts a branch at each anchor. In a window, they are all in its last run of tokens."""
        offset = int(features._true_positions[-1]) - len(features.tokens) + 1
        return Branches.at(context, anchors.to(self._device), offset)

    def _chains(self, features: Features, anchors: Tensor) -> Chains:
        steps, length = self._drafting.steps, len(features.tokens)
        positions = anchors + 1 + torch.arange(steps + 1)[:, None]
        index_at = torch.full((length + steps,), -1)
        index_at[features.sampled] = torch.arange(len(features.sampled))
        tokens, sampled = features.tokens[positions.clamp(max=length - 1)], index_at[positions[1:]]
        rows = self._row_of[tokens[1:]]
        is_reached = ((sampled >= 0) & (rows >= 0)).cumprod(0).bool()
        chains = (tokens[:-1], rows.where(is_reached, -1), sampled.clamp(min=0))
        return Chains(*(tensor.to(self._device) for tensor in chains))

    def _teacher(self, features: Features, chains: Chains) -> tuple[Tensor, Tensor]:
        """Returns the policy's sampling distributions, and the row of each entry of `chains`.

        They are renormalised over the draft's vocabulary.
        """
        needed, rows = chains.sampled.unique(return_inverse=True)
        needed = needed.cpu()
        final = features.final[needed].to(self._teacher_head)
        scores = features.logit_transform.apply_((final @ self._teacher_head.T).float())
        scores.div_(self._temperature)
        # The engine doesn't mask the draft, so the draft has to learn the grammar from the teacher.
        masks = features.masks.take(needed)
        if not masks.allow_everything:
            scores.masked_fill_(~masks.allowed(self._token_ids), torch.finfo(scores.dtype).min)
        return scores.softmax(-1), rows

    def _step(self, branches: Branches, tokens: Tensor) -> tuple[Branches, Tensor]:
        """Has each branch read a token, and returns the longer branches and their logits."""
        with self._autocast():
            branches, states = self._model(branches, self._embed(tokens))
            return branches, self._model.lm_head(states)

    def _served(self, logits: Tensor) -> Tensor:
        """Applies the temperature to the logits of a draft that samples, as SGLang does."""
        return logits / self._temperature if self._drafting.rule.samples else logits
