"""What the draft learns from."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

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

    @property
    def anchors(self) -> Tensor:
        """The positions t where drafting can start: tokens t + 1 and t + 2 are both sampled."""
        return self.sampled[:-1][self.sampled.diff() == 1] - 1

    @property
    def nbytes(self) -> int:
        return self.aux.nbytes + self.final.nbytes + self.masks.bitmasks.nbytes


class FeatureBuffer:
    """The newest features that fit in `max_bytes`, and always the very newest."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self.has_overflowed = False
        self.items: deque[Features] = deque()

    def extend(self, features: Iterable[Features]) -> None:
        for item in features:
            self.items.append(item)
            self._bytes += item.nbytes
            while self._bytes > self._max_bytes and len(self.items) > 1:
                self._bytes -= self.items.popleft().nbytes
                self.has_overflowed = True
