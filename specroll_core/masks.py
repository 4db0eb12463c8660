"""Stores the tokens that a grammar allowed as plain data, and computes log-probs under them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specroll_core.log_probs import FromLogits, Sampling


@dataclass(frozen=True, eq=False)
class TokenMasks:
    """The set of allowed tokens at each of a series of positions.

    Positions with the same set share a row of `bitmasks`.
    """

    bitmasks: Tensor
    """int32 [sets, words]: the distinct sets. Bit b of word w stands for token 32 w + b."""
    rows: Tensor
    """int64 [positions]: the row of `bitmasks` for each position."""

    def __post_init__(self) -> None:
        for name in ("bitmasks", "rows"):
            object.__setattr__(self, name, getattr(self, name).cpu())

    @classmethod
    def from_bytes(cls, masks: Sequence[bytes]) -> "TokenMasks":
        """Builds masks from a little-endian bitmask per position, all of as many 32-bit words."""
        sets: dict[bytes, int] = {}
        rows = torch.tensor([sets.setdefault(mask, len(sets)) for mask in masks], dtype=torch.long)
        if not sets:
            return cls.unconstrained(0)
        words = torch.frombuffer(bytearray().join(sets), dtype=torch.int32)
        return cls(words.view(len(sets), -1), rows)

    @classmethod
    def unconstrained(cls, positions: int, vocab_size: int = 1) -> "TokenMasks":
        """Builds masks that allow every token. `vocab_size` matters only to `concat`."""
        everything = torch.full((1, -(-vocab_size // 32)), -1, dtype=torch.int32)
        return cls(everything, torch.zeros(positions, dtype=torch.long))

    @classmethod
    def concat(cls, masks: Sequence["TokenMasks"]) -> "TokenMasks":
        """Concatenates the positions of one or more masks, whose bitmasks have the same width."""
        rows, offset = [], 0
        for part in masks:
            rows.append(part.rows + offset)
            offset += len(part.bitmasks)
        return cls(torch.cat([part.bitmasks for part in masks]), torch.cat(rows))

    def take(self, positions: Tensor) -> "TokenMasks":
        """Returns the masks at these indices, without the sets that only other positions use."""
        sets, rows = self.rows[positions.cpu()].unique(return_inverse=True)
        return TokenMasks(self.bitmasks[sets], rows)

    @property
    def allow_everything(self) -> bool:
        """Whether every token is allowed at every position."""
        return bool((self.bitmasks == -1).all())

    def allowed(self, token_ids: Tensor) -> Tensor:
        """Returns bool [positions, len(token_ids)], on the device of `token_ids`."""
        if self.allow_everything:
            shape = (len(self.rows), len(token_ids))
            return torch.ones((), dtype=torch.bool, device=token_ids.device).expand(shape)
        # A trainer may pad its vocabulary beyond the engine's, and those tokens are never allowed.
        padded = torch.nn.functional.pad(self.bitmasks.to(token_ids.device), (0, 1))
        words = padded[:, (token_ids // 32).clamp(max=padded.shape[1] - 1)]
        return ((words >> (token_ids % 32).int()) & 1).bool()[self.rows.to(token_ids.device)]

    def log_probs(self, logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
        """Computes each token's log-prob among the tokens that were allowed at its position.

        The backward pass keeps nothing of the logits' size but `logits` itself. `logits` is
        [positions, vocabulary], and is divided by `temperature`. The result is float32, with
        gradients.

        Raises:
            ValueError: There is not exactly one token and one row of logits for each mask.
        """
        if not len(logits) == len(tokens) == len(self.rows) or logits.ndim != 2:
            raise ValueError(
                f"There are {len(self.rows)} masks, {len(tokens)} tokens and logits of shape "
                f"{tuple(logits.shape)}. Give a token and a row of logits for each mask."
            )
        sampling = Sampling(tokens.to(logits.device), self, temperature, logits.shape[1])
        rows = torch.arange(len(logits), device=logits.device)
        result: Tensor = FromLogits.apply(logits, rows, sampling)
        return result
