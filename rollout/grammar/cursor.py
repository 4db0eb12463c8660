"""Says which tokens are allowed at each position of a turn, across the end of its reasoning.

A mask is a bitmask in bytes: bit b of byte n stands for token 8 n + b.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from rollout.errors import RolloutError


class Matcher(Protocol):
    """A backend's position in a grammar."""

    def mask(self) -> bytes:
        """Returns the mask of the tokens that may come next."""

    def accept(self, token: int) -> bool:
        """Advances past `token` if it is allowed, and returns whether it was."""


def mask_bytes(vocab_size: int) -> int:
    """Returns the length of a mask, which is padded to whole 32-bit words."""
    return 4 * math.ceil(vocab_size / 32)


def everything(vocab_size: int) -> bytes:
    """Returns the mask that allows every token."""
    return b"\xff" * mask_bytes(vocab_size)


def allows(mask: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)


def _without(mask: bytes, tokens: Iterable[int]) -> bytes:
    bits = bytearray(mask)
    for token in tokens:
        bits[token // 8] &= ~(1 << token % 8)
    return bytes(bits)


class Cursor:
    """A position in a turn, which knows the tokens that may come next.

    The grammar starts after `marker`, which ends reasoning. With no marker it starts at once.
    Reasoning may hold anything but the complete sequence `barred`.
    """

    def __init__(
        self,
        matcher: Matcher,
        marker: Sequence[int],
        barred: Sequence[int],
        stop_tokens: Sequence[int],
        vocab_size: int,
    ) -> None:
        self._matcher = matcher
        self._marker = tuple(marker)
        self._barred = tuple(barred)
        self._stop_tokens = stop_tokens
        self._vocab_size = vocab_size
        self._everything = everything(vocab_size)
        self._not_barred = _without(self._everything, self._barred[-1:])
        # The latest tokens of the reasoning, up to and including the marker.
        self._recent: tuple[int, ...] = ()
        self._ended = False

    def _follows(self, tokens: tuple[int, ...]) -> bool:
        return not tokens or self._recent[-len(tokens) :] == tokens

    @property
    def _is_reasoning(self) -> bool:
        return not self._follows(self._marker)

    def mask(self) -> bytes:
        """Returns the mask of the tokens that may come next."""
        if self._is_reasoning:
            return self._not_barred if self._follows(self._barred[:-1]) else self._everything
        if self._ended:
            stops = sum(1 << token for token in set(self._stop_tokens))
            return stops.to_bytes(len(self._everything), "little")
        return self._matcher.mask()

    def advance(self, token: int) -> bool:
        """Advances past `token` if it is allowed, and returns whether it was."""
        if not 0 <= token < self._vocab_size:
            return False
        if self._is_reasoning:
            if allowed := allows(self.mask(), token):
                self._recent = (*self._recent, token)[-len(self._marker + self._barred) :]
            return allowed
        if token in self._stop_tokens:  # the libraries disagree on what may follow one
            self._ended = allows(self.mask(), token)
            return self._ended
        return not self._ended and self._matcher.accept(token)

    def commit(self, tokens: Iterable[int]) -> None:
        """Advances past `tokens`. Raises `RolloutError` at the first that is not allowed."""
        for token in tokens:
            if not self.advance(token):
                raise RolloutError(f"The grammar does not allow token {token} here.")
