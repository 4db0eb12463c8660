"""Compares sampled tokens' surprisal with the entropy of the distribution that they came from."""

import math

import torch
from torch import Tensor

from specroll_core.log_probs import Sampling, Scores
from specroll_core.masks import TokenMasks

_NEGLIGIBLE = -80.0
"""A log-prob that counts for nothing, and whose exponential is still a normal float32."""
_WIDEST_NUCLEUS = 1024
_MARGIN = 0.5
"""The nats by which a token must be inside a nucleus, for rounding not to move it out."""


class Surprisal(Sampling):
    """Gives a row for each position, in one pass and without gradients.

    A row holds the token's log-prob, its surprisal less the entropy, and the variance of that. The
    second has a mean of 0 if the token was sampled from this distribution.
    """

    def forward(self, scores: Scores) -> tuple[Tensor, Tensor]:
        chosen = torch.full((len(self.tokens), 1), -torch.inf, device=self.tokens.device)
        blocks = []
        for ids, logits, forbidden in self._blocks(scores):
            scaled, (is_here, columns) = self._scaled_(logits, forbidden), self._columns(ids)
            chosen = scaled.gather(1, columns).where(is_here, chosen)
            top = scaled.amax(1).clamp_(min=-1e30)  # a whole block may be forbidden
            below = scaled.sub_(top[:, None]).clamp_(min=_NEGLIGIBLE)
            terms = below.exp()
            moments = terms.sum(1), terms.mul_(below).sum(1), terms.mul_(below).sum(1)
            blocks.append(torch.stack([top, *moments]))
        tops, mass, first, second = torch.stack(blocks, 1)
        shift = (tops - tops.amax(0)).clamp_(min=_NEGLIGIBLE)
        total = (shift.exp() * mass).sum(0)
        weight = shift.exp() / total
        mean = (weight * (first + shift * mass)).sum(0)
        square = (weight * (second + 2 * shift * first + shift.square() * mass)).sum(0)
        own = chosen[:, 0] - tops.amax(0)
        return torch.stack([own - total.log(), mean - own, square - mean.square()], 1), total


def surprisals(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Returns the rows of `Surprisal` for logits of [positions, vocabulary]."""
    masks = TokenMasks.unconstrained(len(tokens))
    sampling = Surprisal(tokens, masks, temperature, logits.shape[1])
    return sampling.forward(lambda ids: logits[:, ids].to(torch.float32, copy=True))[0]


def nucleus_surprisals(
    logits: Tensor, tokens: Tensor, temperature: float, top_p: float, top_k: int
) -> Tensor:
    """Does what `surprisals` does under top-p and top-k, without knowing what they left.

    An engine may cut at another token than these logits do. So the tokens near the edge count for
    nothing, and the others are compared with the distribution among themselves. A `top_k` of 0
    is no limit.
    """
    scaled = logits.float() / temperature
    best, ids = scaled.topk(min(top_k or _WIDEST_NUCLEUS, _WIDEST_NUCLEUS, scaled.shape[1]))
    # Top-p may apply to what top-k has left, which gives the smaller nucleus.
    whole = best if top_k == best.shape[1] else scaled
    probs = (best - whole.logsumexp(1, keepdim=True)).exp()
    before = probs.cumsum(1) - probs
    kept = best.masked_fill(before > top_p, -torch.inf)
    edge = best.where(before > top_p, best[:, -1:]).amax(1, keepdim=True)
    sure_p = top_p / (top_p + (1 - top_p) * math.exp(_MARGIN))
    is_sure = (before <= sure_p) & (best > edge + _MARGIN)
    is_token = (ids == tokens[:, None]) & is_sure
    rows = surprisals(best.masked_fill(~is_sure, -torch.inf), is_token.int().argmax(1), 1.0)
    rows = rows.where(is_token.any(1, keepdim=True), 0)
    rows[:, 0] = scaled.gather(1, tokens[:, None])[:, 0] - kept.logsumexp(1)
    return rows
