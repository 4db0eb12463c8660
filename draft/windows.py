"""Chooses the parts of an iteration's sequences whose hidden states are kept for the draft.

A few long responses would fill the memory for them, and are too narrow a sample to train and score
on. A window is a run of tokens, with a thin sample of all that came before it. Each keeps its true
position, so the draft still attends over the whole length.
"""

import heapq
from collections.abc import Hashable
from random import Random
from typing import Generic, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)

MIN_WINDOW = 1024
"""Sequences are cut no shorter than this, unless the memory is too small for four."""
ENOUGH_SEQUENCES = 40
"""Windows are made no shorter than it takes to fit this many."""


def window_rows(length: int, size: int, first: int, random: Random) -> Tensor:
    """Returns the ascending positions of at most `size` tokens, of a sequence with `length`.

    The run lies at a random place after `first`, which is where the policy began to sample.
    """
    earlier = size // 4
    run = size - earlier
    # Often at the very end, which is all that was sampled if `first` is unknown and too low.
    stop = min(length, first + run + random.randrange(max(1, (length - first) * 5 // 4 - run)))
    if stop <= size:
        return torch.arange(min(length, size))
    opening = earlier // 2  # which attention favours, and which holds the task
    between = sorted(random.sample(range(opening, stop - run - 1), earlier - opening))
    return torch.tensor([*range(opening), *between, *range(stop - run, stop)])


class WindowChooser(Generic[Key]):
    """Fits a stream of sequences into `max_tokens`. The same offers give the same choices.

    Given the number of `sequences` to come, it keeps windows of a random sample. With None, it
    keeps the first that fit. With `one_whole`, one long sequence that fits well stays uncut.
    """

    def __init__(self, max_tokens: int, sequences: int | None, *, one_whole: bool = False) -> None:
        self.kept: dict[Key, Tensor] = {}
        """The positions that are kept of each sequence, in the order of the offers."""
        self._room = self._size = max_tokens
        self._whole_limit = max_tokens // 3 if one_whole else 0
        self._is_random = bool(sequences)
        if sequences:
            share = (max_tokens - self._whole_limit) // min(sequences, ENOUGH_SEQUENCES)
            self._size = max(share, min(MIN_WINDOW, max_tokens // 4))
        self._random = Random(0)
        self._offers = 0
        self._by_rank: list[tuple[float, int, Key]] = []

    def offer(self, key: Key, length: int, first: int = 0) -> None:
        """Considers a sequence, which may take the place of earlier ones in `kept`."""
        self._offers += 1
        rank = self._random.random() if self._is_random else -self._offers
        if self._size < length <= self._whole_limit:
            rank, self._whole_limit, self.kept[key] = 1.0, 0, torch.arange(length)
        else:
            self.kept[key] = window_rows(length, self._size, first, self._random)
        self._room -= len(self.kept[key])
        heapq.heappush(self._by_rank, (rank, self._offers, key))
        while self._room < 0:
            self._room += len(self.kept.pop(heapq.heappop(self._by_rank)[2]))
