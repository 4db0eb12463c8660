"""Computes log-probs and entropies under masks, a block of the vocabulary at a time.

The softmax is computed again in the backward pass, so nothing of the logits' size is kept for it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

if TYPE_CHECKING:
    from specroll_core.masks import TokenMasks

_BLOCK_ELEMENTS = {"cpu": 2**22, "cuda": 2**24}
_WORD = 32


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output, before the softmax."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, scores: Tensor) -> Tensor:
        """Turns the head's output into the model's logits, in place."""
        if self.cap:
            return scores.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return scores if self.scale == 1 else scores.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float:
        """Returns the derivative of `apply_`, where it gave these logits."""
        return self.scale * (1 - (logits / self.cap).square_()) if self.cap else self.scale


Scores = Callable[[slice], Tensor]
"""Returns a new float32 tensor of the head's output, for all positions and some token ids."""


@dataclass(frozen=True, eq=False)
class Supports:
    """The few tokens that top-p or top-k left at each position.

    Nearly all positions differ, so bitmasks would take 300 MB for one response of 16,000 tokens.
    """

    ids: Tensor
    """The token ids of all positions, one position after another."""
    lengths: Tensor

    @classmethod
    def of(cls, supports: Sequence[Sequence[int]]) -> "Supports":
        ids = torch.from_numpy(numpy.concatenate(supports))
        return cls(ids, torch.tensor(list(map(len, supports))))

    def take(self, positions: Tensor) -> "Supports":
        """Returns the supports of these ascending positions."""
        is_taken = torch.zeros(len(self.lengths), dtype=torch.bool).index_fill_(0, positions, True)
        return Supports(self.ids[is_taken.repeat_interleave(self.lengths)], self.lengths[positions])


Forbidden = Callable[[slice], Tensor | None]
"""Returns where some token ids are forbidden, for all positions, or None if nowhere."""


def _outside_supports(supports: Supports, device: torch.device) -> Forbidden:
    ids, order = supports.ids.long().sort()
    rows = torch.repeat_interleave(supports.lengths)[order].to(device)
    columns = ids.to(device)

    def forbidden(block: slice) -> Tensor:
        inside = slice(*torch.searchsorted(ids, torch.tensor([block.start, block.stop])).tolist())
        shape = (len(supports.lengths), block.stop - block.start)
        result = torch.ones(shape, dtype=torch.bool, device=device)
        result[rows[inside], columns[inside] - block.start] = False
        return result

    return forbidden


def _outside_masks(masks: "TokenMasks", vocab_size: int, device: torch.device) -> Forbidden:
    if masks.allow_everything:
        return lambda block: None
    # A trainer's padding beyond the engine's vocabulary is not allowed.
    missing = max(0, -(-vocab_size // _WORD) - masks.bitmasks.shape[1])
    bitmasks, rows = pad(masks.bitmasks.to(device), (0, missing)), masks.rows.to(device)
    bits = torch.arange(_WORD, dtype=torch.int32, device=device)

    def forbidden(block: slice) -> Tensor:
        words = bitmasks[:, block.start // _WORD : -(-block.stop // _WORD), None]
        return (words >> bits & 1 == 0).flatten(1)[:, : block.stop - block.start][rows]

    return forbidden


@dataclass(frozen=True, eq=False)
class Sampling:
    """The sampled `tokens`, and what turns the head's output into their distribution."""

    tokens: Tensor
    masks: "TokenMasks | Supports"
    temperature: float
    vocab_size: int
    transform: LogitTransform = LogitTransform()

    def _blocks(self, scores: Scores) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Yields each block's token ids, its logits, and where those are forbidden, if at all."""
        device, masks = self.tokens.device, self.masks
        words = max(1, _BLOCK_ELEMENTS.get(device.type, 2**24) // max(1, len(self.tokens)) // _WORD)
        if isinstance(masks, Supports):
            forbidden = _outside_supports(masks, device)
        else:
            forbidden = _outside_masks(masks, self.vocab_size, device)
        for start in range(0, self.vocab_size, words * _WORD):
            ids = slice(start, min(start + words * _WORD, self.vocab_size))
            yield ids, self.transform.apply_(scores(ids)), forbidden(ids)

    def _scaled_(self, logits: Tensor, forbidden: Tensor | None) -> Tensor:
        logits.div_(self.temperature)
        return logits if forbidden is None else logits.masked_fill_(forbidden, -torch.inf)

    def _columns(self, ids: slice) -> tuple[Tensor, Tensor]:
        """Returns whether each token is in a block, and a column of it that is right if so."""
        columns = self.tokens[:, None] - ids.start
        inside = columns.clamp(0, ids.stop - ids.start - 1)
        return columns == inside, inside

    def forward(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """Returns each token's log-prob, and the log of its softmax's denominator."""
        chosen = torch.full((len(self.tokens), 1), -torch.inf, device=self.tokens.device)
        total = chosen.clone()
        for ids, logits, forbidden in self._blocks(scores):
            scaled, (is_here, columns) = self._scaled_(logits, forbidden), self._columns(ids)
            chosen = scaled.gather(1, columns).where(is_here, chosen)
            total = total.logaddexp(scaled.logsumexp(1, keepdim=True))
        return (chosen - total)[:, 0], total

    def backward(
        self, scores: Scores, total: Tensor, upstream: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yields the gradient of the head's output, block by block."""
        weight = upstream[:, None] / self.temperature
        for ids, logits, forbidden in self._blocks(scores):
            slope, (is_here, columns) = self.transform.slope(logits), self._columns(ids)
            gradient = self._scaled_(logits, forbidden).sub_(total).exp_().mul_(-weight)
            gradient.scatter_add_(1, columns, weight * is_here)
            yield ids, gradient if self.transform == LogitTransform() else gradient.mul_(slope)


class Entropy(Sampling):
    """Gives the entropy of each position's distribution, in place of its token's log-prob."""

    def forward(self, scores: Scores) -> tuple[Tensor, Tensor]:
        total = super().forward(scores)[1]
        entropy = torch.zeros_like(total)
        for _, logits, forbidden in self._blocks(scores):
            probs = self._scaled_(logits, forbidden).sub_(total).exp_()
            entropy += torch.special.entr(probs).sum(1, keepdim=True)
        return entropy[:, 0], torch.cat([total, entropy], 1)

    def backward(
        self, scores: Scores, total: Tensor, upstream: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        weight, (total, entropy) = upstream[:, None] / self.temperature, total.chunk(2, 1)
        for ids, logits, forbidden in self._blocks(scores):
            slope = self.transform.slope(logits)
            probs = self._scaled_(logits, forbidden).sub_(total).exp_()
            yield ids, torch.special.entr(probs).sub_(probs.mul_(entropy)).mul_(weight * slope)


class FromLogits(torch.autograd.Function):
    """Computes log-probs from some `rows` of the logits, which may repeat, without copying them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, sampling: Sampling) -> Tensor:
        log_probs, total = sampling.forward(lambda ids: logits[rows, ids].float())
        ctx.save_for_backward(logits)
        ctx.others = rows, sampling, total
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (logits,), (rows, sampling, total) = ctx.saved_tensors, ctx.others
        gradient = torch.zeros_like(logits)
        for ids, block in sampling.backward(lambda ids: logits[rows, ids].float(), total, upstream):
            gradient[:, ids].index_add_(0, rows, block.to(logits.dtype))
        return gradient, None, None


class FromHidden(torch.autograd.Function):
    """Computes log-probs from the final hidden states and the head, and never all the logits."""

    @staticmethod
    def _scores(hidden: Tensor, head: Tensor) -> Scores:
        return lambda ids: (hidden @ head[ids].to(hidden.dtype).T).float()

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, sampling: Sampling) -> Tensor:
        log_probs, total = sampling.forward(FromHidden._scores(hidden, head))
        ctx.save_for_backward(hidden, head)
        ctx.others = sampling, total
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (hidden, head), (sampling, total) = ctx.saved_tensors, ctx.others
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)  # a sum over many blocks
        of_head = torch.zeros_like(head) if ctx.needs_input_grad[1] else None
        for ids, block in sampling.backward(FromHidden._scores(hidden, head), total, upstream):
            narrow = block.to(hidden.dtype)
            of_hidden += narrow @ head[ids].to(hidden.dtype)
            if of_head is not None:
                of_head[ids] = narrow.T @ hidden
        return of_hidden.to(hidden.dtype), of_head, None
