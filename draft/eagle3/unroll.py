"""Runs a draft along one sequence of its target, for the loss and for the replay of drafting.

An anchor is a position at which drafting starts (see `draft.eagle3.model`). Anchors go through the
network a chunk at a time. Only the context, which is a few vectors per token, grows with the
sequence.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from draft.base import TargetWeights
from draft.drafting import LossConfig
from draft.eagle3.model import Branches, Context, Eagle3
from draft.features import Features
from specroll_core.lookup import NO_TOKEN, WINDOW, find
from specroll_core.proposal import Vocabulary, propose
from specroll_core.vocab import VocabMap

_BRANCHES_PER_CHUNK = {"cpu": 256, "cuda": 1024}
_CONTEXT_BLOCK = 2048
_NEVER = 1e-30
"""A probability below this counts as 0, since its log's gradient would overflow."""


class Chains(NamedTuple):
    """What the policy went on to sample from each anchor. Tensors are [steps, anchors]."""

    read: Tensor
    """The token that each step reads."""
    wanted: Tensor
    """The token that each step should propose. It is -1 from where the policy's turn ends."""
    sampled: Tensor
    """The index of that token in `Features.sampled`, where `wanted` is not -1."""
    lengths: Tensor
    """How many tokens of the whole sequence come before it."""


class Support(NamedTuple):
    """The tokens that can be proposed in a sequence: the draft's vocabulary, and then its others.

    Distributions have a column for each, which spares them most of the target's vocabulary.
    """

    token_ids: Tensor
    column_of: Tensor
    """The column of each of the target's tokens, or -1."""
    head: Tensor
    """The target's head for the others."""
    contexts: Tensor
    """What lookup searches after each number of tokens, as columns."""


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
        branches = Branches.at(context, anchors.to(self._device), offset)
        if not self._model.config.sliding_window:
            return branches
        positions = features._true_positions[: len(branches.keys)]
        return branches._replace(key_positions=positions.to(self._device))

    def _chains(self, features: Features, anchors: Tensor) -> Chains:
        steps, length = self._drafting.steps, len(features.tokens)
        rows = anchors + 1 + torch.arange(steps + 1)[:, None]
        index_at = torch.full((length + steps,), -1)
        index_at[features.sampled] = torch.arange(len(features.sampled))
        tokens, sampled = features.tokens[rows.clamp(max=length - 1)], index_at[rows[1:]]
        wanted = tokens[1:].where((sampled >= 0).cumprod(0).bool(), -1)
        lengths = features._true_positions[anchors] + 2 + torch.arange(steps)[:, None]
        chains = (tokens[:-1], wanted, sampled.clamp(min=0), lengths)
        return Chains(*(tensor.to(self._device) for tensor in chains))

    def _support(self, features: Features) -> Support:
        history = features._all_tokens
        others = history[self._row_of[history] < 0].unique()
        column_of = self._row_of.clone()
        column_of[others] = len(self._token_ids) + torch.arange(len(others))
        others, column_of, history = (t.to(self._device) for t in (others, column_of, history))
        window = min(WINDOW, len(history))
        columns = pad(column_of[history].int(), (window, 0), value=NO_TOKEN)
        token_ids, head = torch.cat([self._token_ids, others]), self._target.head[others]
        return Support(token_ids, column_of, head.to(self._dtype), columns.unfold(0, window, 1))

    def _teacher(
        self, features: Features, support: Support, chains: Chains
    ) -> tuple[Tensor, Tensor]:
        """Returns the policy's sampling distributions, and the row of each entry of `chains`.

        They are renormalised over the `support`.
        """
        needed, rows = chains.sampled.unique(return_inverse=True)
        needed = needed.cpu()
        final = features.final[needed].to(self._teacher_head)
        logits = torch.cat([final @ head.T for head in (self._teacher_head, support.head)], 1)
        scores = features.logit_transform.apply_(logits.float()).div_(self._temperature)
        # The engine doesn't mask the draft, so the draft has to learn the grammar from the teacher.
        masks = features.masks.take(needed)
        if not masks.allow_everything:
            scores.masked_fill_(~masks.allowed(support.token_ids), torch.finfo(scores.dtype).min)
        return scores.softmax(-1), rows

    def _step(self, branches: Branches, tokens: Tensor) -> tuple[Branches, Tensor]:
        """Has each branch read a token, and returns the longer branches and the head's inputs."""
        with self._autocast():
            stepped: tuple[Branches, Tensor] = self._model(branches, self._embed(tokens))
        return stepped

    def _logits(self, states: Tensor) -> Tensor:
        """Returns the network's logits, at the policy's temperature if the draft samples."""
        with self._autocast():
            logits: Tensor = self._model.lm_head(states)
        return logits / self._temperature if self._drafting.rule.samples else logits

    def _proposal(self, logits: Tensor, support: Support, lengths: Tensor) -> Tensor:
        """Returns what an engine drafts from after contexts of these `lengths`, over `support`."""
        matches = find(support.contexts[lengths]) if self._drafting.lookup else None
        columns = torch.arange(len(support.token_ids), device=self._device)
        size = logits.shape[1]
        vocabulary = Vocabulary(columns[:size], columns.where(columns < size, -1))
        out = torch.zeros(len(logits), len(columns), device=self._device)
        return propose(logits, vocabulary, matches, self._model.lookup_gate, out)


def cross_entropies(proposal: Tensor, teacher: Tensor) -> Tensor:
    """Returns each row's cross-entropy, without the tokens that cannot be proposed."""
    return torch.neg(torch.linalg.vecdot(teacher, proposal.where(proposal > _NEVER, 1.0).log()))
