"""What the draft learns from."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from draft.errors import DraftError
from draft.masks import TokenMasks


@dataclass(frozen=True, eq=False)
class Features:
    """One sequence as the target saw it."""

    tokens: Tensor
    """int64 [tokens]."""
    aux: Tensor
    """[tokens, 3 x hidden]: the inputs of three target layers, side by side."""
    sampled: Tensor
    """int64 [sampled]: the ascending positions of the tokens that the policy chose."""
    final: Tensor
    """[sampled, hidden]: what the target's head read to choose each of them."""
    masks: TokenMasks
    """What the grammar allowed for each of them."""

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
        indices = (self.tokens, self.sampled, self.masks.rows, self.masks.bitmasks)
        return sum(tensor.nbytes for tensor in (self.aux, self.final, *indices))

    @property
    def is_finite(self) -> bool:
        states = (tensor for tensor in (self.aux, self.final) if tensor.numel())
        return all(torch.stack(tensor.aminmax()).isfinite().all() for tensor in states)

    def first(self, length: int) -> "Features":
        """A copy of the sequence's start."""
        kept = (self.sampled < length).nonzero()[:, 0]
        tokens, aux = self.tokens[:length].clone(), self.aux[:length].clone()
        return Features(tokens, aux, self.sampled[kept], self.final[kept], self.masks.take(kept))


class FeatureBuffer:
    """The newest features that fit in `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self.items: deque[Features] = deque()

    def add(self, item: Features) -> bool:
        """Returns whether it was kept. A sequence loses its end, to leave room for three more."""
        while 4 * item.nbytes > self._max_bytes and len(item.anchors):
            item = item.first(len(item.tokens) * 3 // 4)
        if not len(item.anchors):
            return False
        self.items.append(item)
        self._bytes += item.nbytes
        while self._bytes > self._max_bytes:
            self._bytes -= self.items.popleft().nbytes
        return True
