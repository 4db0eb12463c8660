"""Defines the target's hidden states on which the draft trains, and a buffer for them."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from draft.errors import DraftError
from draft.masks import TokenMasks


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


@dataclass(frozen=True, eq=False)
class Features:
    """One sequence's tokens, with the target's hidden states and the grammar's masks.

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
    logit_transform: LogitTransform = LogitTransform()
    """How the policy's logits follow from `final` times the head."""

    def __post_init__(self) -> None:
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
        indices = (self.tokens, self.sampled, self.masks.rows, self.masks.bitmasks)
        return sum(tensor.nbytes for tensor in (self.aux, self.final, *indices))

    @property
    def is_finite(self) -> bool:
        """Whether the hidden states are free of NaN and infinity."""
        states = (tensor for tensor in (self.aux, self.final) if tensor.numel())
        return all(torch.stack(tensor.aminmax()).isfinite().all() for tensor in states)

    def first(self, length: int) -> "Features":
        """Copies the start of the sequence.

        Args:
            length: The number of tokens to keep.

        Returns:
            The features of those tokens, which share no memory with these.
        """
        kept = (self.sampled < length).nonzero()[:, 0]
        tokens, aux = self.tokens[:length].clone(), self.aux[:length].clone()
        sampled, final, masks = self.sampled[kept], self.final[kept], self.masks.take(kept)
        return Features(tokens, aux, sampled, final, masks, self.logit_transform)


class FeatureBuffer:
    """A queue that keeps the newest features that fit in `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self.items: deque[Features] = deque()

    def add(self, item: Features) -> bool:
        """Adds a sequence, evicts the oldest as needed, and returns whether it was added.

        A sequence is truncated to a quarter of the buffer, so that at least four fit. One with no
        anchor is not added.
        """
        while 4 * item.nbytes > self._max_bytes and len(item.anchors):
            item = item.first(len(item.tokens) * 3 // 4)
        if not len(item.anchors):
            return False
        self.items.append(item)
        self._bytes += item.nbytes
        while self._bytes > self._max_bytes:
            self._bytes -= self.items.popleft().nbytes
        return True
