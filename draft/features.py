"""Defines the target's hidden states on which the draft trains, and a buffer for them."""

from collections import deque
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from draft.windows import ENOUGH_SEQUENCES, MIN_WINDOW, window_rows
from specroll_core.errors import DraftError
from specroll_core.log_probs import LogitTransform
from specroll_core.masks import TokenMasks


class Window(NamedTuple):
    """The tokens of a sequence at some positions, in the form that `Features` has them."""

    tokens: Tensor
    sampled: Tensor
    """The sampled tokens in the last run of positions, as indices into `tokens`."""
    chosen: Tensor
    """Which of the sequence's sampled tokens those are."""

    @classmethod
    def of(cls, tokens: Tensor, sampled: Tensor, rows: Tensor) -> "Window":
        """Cuts out the ascending positions `rows`, as far as the last sampled token among them."""
        run = int((rows - torch.arange(len(rows)) == rows[-1] - len(rows) + 1).sum())
        chosen = ((sampled > rows[-run]) & (sampled <= rows[-1])).nonzero()[:, 0]
        inside = sampled[chosen] - (rows[-1] - len(rows) + 1)
        # The draft reads a token with the state before it, so that token stands in after a gap.
        read = torch.cat([rows[:1], rows[:-1] + 1])
        return cls(tokens[read[: int(inside[-1]) + 1 if len(inside) else 0]], inside, chosen)


@dataclass(frozen=True, eq=False)
class Features:
    """One sequence's tokens, with the target's hidden states and the grammar's masks.

    The tensors are moved to the host.

    Raises:
        DraftError: The fields' lengths disagree, or `sampled` does not hold ascending positions
            after the first token.
    """

    tokens: Tensor
    """int64 [tokens]: the token ids of the prompt and the response."""
    aux: Tensor
    """[tokens, 3 x hidden]: the aux hidden states, the concatenated inputs of 3 target layers."""
    sampled: Tensor
    """int64 [sampled]: the ascending positions of the tokens that the policy sampled."""
    final: Tensor
    """[sampled, hidden]: the final hidden state from which each of those tokens was sampled."""
    masks: TokenMasks
    """The tokens that the grammar allowed at each sampled position."""
    logit_transform: LogitTransform = field(default_factory=LogitTransform)
    """How the policy's logits follow from `final` times the head."""
    positions: Tensor | None = None
    """int64 [tokens]: where the rows of `aux` were, if they are only a window of their sequence."""
    history: Tensor | None = None
    """int64: all the tokens of the sequence that a window was cut from, for lookup."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                object.__setattr__(self, name, value.detach().cpu())
        per_token = len(self.tokens) == len(self.aux)
        if not per_token or not len(self.sampled) == len(self.final) == len(self.masks.rows):
            raise DraftError(
                "Features need a row of `aux` per token, and a row of `final` and a mask per "
                "sampled token."
            )
        if len(self.sampled) and not (
            0 < self.sampled[0] <= self.sampled[-1] < len(self.tokens)
            and (self.sampled.diff() > 0).all()
        ):
            raise DraftError("`sampled` must be ascending positions in `tokens`, after the first.")

    @property
    def anchors(self) -> Tensor:
        """The positions t where drafting can start: tokens t + 1 and t + 2 are both sampled."""
        return self.sampled[:-1][self.sampled.diff() == 1] - 1

    @property
    def nbytes(self) -> int:
        """The total size of the tensors, in bytes."""
        indices = [self.tokens, self.sampled, self.masks.rows, self.masks.bitmasks]
        if self.history is not None:
            indices.append(self.history)
        return sum(tensor.nbytes for tensor in (self.aux, self.final, *indices))

    @property
    def is_finite(self) -> bool:
        """Whether the hidden states are free of NaN and infinity."""
        states = (tensor for tensor in (self.aux, self.final) if tensor.numel())
        return all(torch.stack(tensor.aminmax()).isfinite().all() for tensor in states)

    @property
    def _true_positions(self) -> Tensor:
        return torch.arange(len(self.tokens)) if self.positions is None else self.positions

    @property
    def _all_tokens(self) -> Tensor:
        return self.tokens if self.history is None else self.history

    def _window(self, size: int) -> "Features":
        """Copies a window of at most `size` tokens."""
        length, first = int(self.sampled[-1]) + 1, int(self.sampled[0])
        rows = window_rows(length, size, first, Random(int(self.tokens.sum())))
        tokens, sampled, chosen = Window.of(self.tokens, self.sampled, rows)
        rows, masks = rows[: len(tokens)], self.masks.take(chosen)
        aux, final, positions = self.aux[rows], self.final[chosen], self._true_positions[rows]
        transform, history = self.logit_transform, self._all_tokens
        return Features(tokens, aux, sampled, final, masks, transform, positions, history)


class FeatureBuffer:
    """A queue that keeps the newest features that fit in `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self.items: deque[Features] = deque()

    def _make_room(self) -> None:
        """Halves the longest sequence while there are few, and otherwise evicts the oldest."""
        if len(self.items) <= 2 * ENOUGH_SEQUENCES:
            at, longest = max(enumerate(self.items), key=lambda pair: len(pair[1].tokens))
            size = max(MIN_WINDOW, len(longest.tokens) // 2)
            shorter = longest._window(size) if size < len(longest.tokens) else None
            if shorter and len(shorter.anchors):
                self._bytes += shorter.nbytes - longest.nbytes
                self.items[at] = shorter
                return
        self._bytes -= self.items.popleft().nbytes

    def add(self, item: Features) -> bool:
        """Adds a sequence, makes room as needed, and returns whether it was added.

        A sequence is cut to a quarter of the buffer, so that at least four fit. One with no anchor
        is not added.
        """
        while 4 * item.nbytes > self._max_bytes and len(item.anchors):
            item = item._window(len(item.tokens) * 3 // 4)
        if not len(item.anchors):
            return False
        self.items.append(item)
        self._bytes += item.nbytes
        while self._bytes > self._max_bytes:
            self._make_room()
        return True
