"""Which tokens a grammar allowed, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class TokenMasks:
    """The allowed set at each of a run of positions. Positions with the same set share a row."""

    bitmasks: Tensor
    """int32 [sets, words]. Bit b of word w stands for token 32 w + b."""
    rows: Tensor
    """int64 [positions], into `bitmasks`."""

    @classmethod
    def from_bitmasks(cls, bitmasks: Tensor) -> "TokenMasks":
        seen: dict[bytes, tuple[int, int]] = {}
        found = [
            seen.setdefault(bits.tobytes(), (len(seen), position))
            for position, bits in enumerate(bitmasks.numpy())
        ]
        firsts = [position for _, position in seen.values()]
        return cls(bitmasks[firsts], torch.tensor([row for row, _ in found], dtype=torch.long))

    @classmethod
    def unconstrained(cls, positions: int, vocab_size: int = 1) -> "TokenMasks":
        """`vocab_size` matters only to `concat`."""
        everything = torch.full((1, -(-vocab_size // 32)), -1, dtype=torch.int32)
        return cls(everything, torch.zeros(positions, dtype=torch.long))

    @classmethod
    def concat(cls, masks: Sequence["TokenMasks"]) -> "TokenMasks":
        rows, offset = [], 0
        for part in masks:
            rows.append(part.rows + offset)
            offset += len(part.bitmasks)
        return cls(torch.cat([part.bitmasks for part in masks]), torch.cat(rows))

    def take(self, positions: Tensor) -> "TokenMasks":
        sets, rows = self.rows[positions].unique(return_inverse=True)
        return TokenMasks(self.bitmasks[sets], rows)

    @property
    def allow_everything(self) -> bool:
        return bool((self.bitmasks == -1).all())

    def allowed(self, token_ids: Tensor) -> Tensor:
        """bool [positions, len(token_ids)], on the device of `token_ids`."""
        if self.allow_everything:
            shape = (len(self.rows), len(token_ids))
            return torch.ones((), dtype=torch.bool, device=token_ids.device).expand(shape)
        words = self.bitmasks.to(token_ids.device)[:, token_ids // 32]
        return ((words >> (token_ids % 32).int()) & 1).bool()[self.rows.to(token_ids.device)]
