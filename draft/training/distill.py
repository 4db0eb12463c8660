"""Chooses the vocabulary and the learning rates for a draft that is trained from scratch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from specroll_core.vocab import VocabMap

_WARMUP_SHARE = 0.05


def choose_vocabulary(
    sequences: Iterable[tuple[Tensor, Tensor]], size: int, target_size: int
) -> VocabMap:
    """Returns a map of the `size` tokens that the policy sampled most often.

    Each of `sequences` is a pair: its tokens, and the positions of those that the policy sampled.
    """
    counts = torch.zeros(target_size, dtype=torch.long)
    seen = torch.zeros(target_size, dtype=torch.bool)
    for tokens, sampled in sequences:
        counts += tokens[sampled].bincount(minlength=target_size)
        seen[tokens] = True
    # Policies copy from their prompts, so those tokens rank next.
    return VocabMap.most_frequent(2 * counts + seen, size)


def learning_rates(peak: float, updates: int) -> list[float]:
    """Returns the learning rate of each update: a linear warm-up to `peak`, then a linear decay."""
    shares = ((index + 0.5) / updates for index in range(updates))
    return [peak * min(x / _WARMUP_SHARE, (1 - x) / (1 - _WARMUP_SHARE)) for x in shares]
