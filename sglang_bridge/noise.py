"""The noise of coupled sampling, and the tokens that it picks.

Each token gets an exponential draw, which a request's seed, the position and the token decide. The
token with the largest probability over its draw is an exact sample: it is the argmax of log-probs
plus Gumbel noise. A draft that ranks its own probabilities so tends to pick the same token.

Users replay seeds, so the noise must never change. `noise_kernel` has the same steps for a GPU.
This module does not import SGLang.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

GOLDEN = -0x61C8864680B583EB
_MIXERS = ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15))
_SORTED_ROWS = 256
"""Sorting takes several times the rows' memory, so it goes by this many."""


def mixed(keys: Tensor) -> Tensor:
    """Hashes 64-bit integers, with the constants of SplitMix64."""
    for shift, factor in _MIXERS:
        keys = (keys ^ (keys >> shift)) * factor
    return keys


def keys_for(seeds: Tensor, positions: Tensor) -> Tensor:
    """Returns the 64 bits that decide the noise at each of a request's positions."""
    return mixed(mixed(seeds + GOLDEN) + positions)


def _stir(bits: Tensor, shift: int, factor: int) -> Tensor:
    """Does one round of a 32-bit hash in place. Torch's shift copies the sign, which is masked."""
    return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor)


def _hashed(keys: Tensor, tokens: Tensor) -> Tensor:
    # The key's second half comes in later, or keys could give shifted copies of each other's noise.
    bits = _stir(torch.add(keys.int(), tokens.int(), alpha=0x61C88647), 16, 0x21F0AAAD)
    bits = _stir(bits.add_((keys >> 32).int()), 15, 0x735A2D97)
    return _stir(bits, 15, 0x7FEB352D)


def _exponential(bits: Tensor) -> Tensor:
    """Turns 32 bits into a draw from 2**-32 to 17. Rare tokens win by the smallest ones."""
    uniform = bits.float().abs_().mul_(2.0**-31).clamp_(2.0**-32, 1 - 2.0**-24)
    rest = 1 - uniform
    # This is -log1p(-uniform), which is slow. The first terms restore what `rest` has rounded off.
    return uniform.add_(rest - 1).sub_(rest.log_())


class Noise(NamedTuple):
    """The noise for several rows of probabilities."""

    keys: Tensor
    is_greedy: Tensor
    """Whether each row gets no noise, so that its likeliest token wins."""

    def draws(self, tokens: Tensor) -> Tensor:
        """Returns the noise as a matrix, in plain torch."""
        draws = _exponential(_hashed(self.keys[:, None], tokens))
        return draws.masked_fill_(self.is_greedy[:, None], 1.0) if self.is_greedy.any() else draws

    def scores(self, probs: Tensor, tokens: Tensor) -> Tensor:
        """Returns each probability over its draw. `tokens` has the token of each column."""
        if probs.is_cuda:
            from sglang_bridge import noise_kernel

            return noise_kernel.scores(probs, *self, tokens)
        draws = self.draws(tokens)
        return torch.div(probs, draws, out=draws)

    def pick(self, probs: Tensor) -> Tensor:
        """Returns the token with the highest score in each row, which has a column for each."""
        if probs.is_cuda:
            from sglang_bridge import noise_kernel

            return noise_kernel.pick(probs, *self)
        # Most columns of a proposal, or of truncated rows, are zero and need no noise.
        is_possible = probs.numpy().max(0) > 0
        if not 0 < np.count_nonzero(is_possible) < len(is_possible) // 2:
            tokens = torch.arange(probs.shape[1], dtype=torch.int32)
            return torch.from_numpy(self.scores(probs, tokens).numpy().argmax(1))
        tokens = torch.from_numpy(is_possible.nonzero()[0])
        return tokens[self.scores(probs.index_select(1, tokens), tokens).numpy().argmax(1)]


def truncated(probs: Tensor, limits: Tensor, widest: int) -> Tensor:
    """Returns `probs` with zeros for what a row's top-k, top-p and min-p in `limits` rule out.

    All three refer to the whole distribution. No top-k is above `widest`.
    """
    kept = torch.zeros_like(probs)
    for rows, own, out in zip(*(t.split(_SORTED_ROWS) for t in (probs, limits, kept)), strict=True):
        top_k, top_p, min_p = own.split(1, 1)
        ranked, tokens = rows.topk(min(widest, rows.shape[1]))
        is_kept = torch.arange(ranked.shape[1], device=probs.device) < top_k
        is_kept &= (ranked.cumsum(1) - ranked <= top_p) | (top_p >= 1)  # a sum may round above 1
        out.scatter_(1, tokens, ranked * (is_kept & (ranked >= min_p * ranked[:, :1])))
    return kept


def self_test(device: torch.device) -> None:
    """Raises if the noise on this device is not the CPU's."""
    rows, size = 4, 5000
    with torch.device("cpu"):
        noise = Noise(keys_for(torch.arange(rows), torch.arange(rows)), torch.arange(rows) == 0)
        probs, tokens = torch.linspace(0, 1, size).repeat(rows, 1), torch.arange(size)
    moved = Noise(*(tensor.to(device) for tensor in noise))
    scores, picked = moved.scores(probs.to(device), tokens.to(device)), moved.pick(probs.to(device))
    wanted = noise.scores(probs, tokens)
    if not (scores.cpu().allclose(wanted, rtol=1e-4) and picked.cpu().equal(wanted.argmax(1))):
        raise ValueError(f"the noise on {device} is not the CPU's")
