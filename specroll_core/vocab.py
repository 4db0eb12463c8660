"""The map from a draft's reduced vocabulary to its target's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specroll_core.errors import DraftError


@dataclass(frozen=True, eq=False)
class VocabMap:
    """The map from a draft's reduced vocabulary to its target's.

    Raises:
        DraftError: `token_ids` is not a non-empty int64 vector of distinct target tokens.
    """

    token_ids: Tensor
    """Entry i is the target token that row i of the draft's head scores."""
    target_size: int
    """The size of the target's vocabulary."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "token_ids", ids := self.token_ids.cpu())
        if ids.dtype != torch.int64 or ids.ndim != 1 or len(ids) == 0:
            raise DraftError("The vocabulary map (d2t) must be a non-empty vector of integers")
        if ids.min() < 0 or ids.max() >= self.target_size:
            raise DraftError(
                f"The vocabulary map (d2t) leads outside the target's {self.target_size} tokens. "
                "It must hold offsets: target id = draft id + d2t[draft id]"
            )
        if len(ids.unique()) != len(ids):
            raise DraftError("The vocabulary map (d2t) sends two draft ids to one target token")

    @classmethod
    def from_d2t(cls, d2t: Tensor, target_size: int) -> "VocabMap":
        """Builds the map from a checkpoint's offsets: target id = draft id + d2t[draft id]."""
        return cls(d2t.cpu() + torch.arange(d2t.numel()), target_size)

    @classmethod
    def most_frequent(cls, counts: Tensor, size: int) -> "VocabMap":
        """Builds an ascending map of the `size` target tokens with the highest `counts`.

        Ties go to low ids, which a BPE vocabulary gives to its commonest tokens.
        """
        ranked = counts.argsort(descending=True, stable=True)
        return cls(ranked[:size].sort().values, len(counts))

    def reselected(self, counts: Tensor) -> "VocabMap":
        """Selects the most frequent tokens again. Ties go to tokens that are already in the map."""
        counts = counts.cpu()
        members_first = self.t2d.int().argsort(descending=True, stable=True)
        ranked = members_first[counts[members_first].argsort(descending=True, stable=True)]
        return VocabMap(ranked[: len(self)].sort().values, self.target_size)

    def rows_of(self, token_ids: Tensor) -> Tensor:
        """Returns the row of the draft's head for each target token, or -1 if it has none."""
        rows = torch.full((self.target_size,), -1)
        rows[self.token_ids] = torch.arange(len(self))
        return rows.to(token_ids.device)[token_ids]

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def d2t(self) -> Tensor:
        """The offsets that SGLang loads: target id = draft id + d2t[draft id]."""
        return self.token_ids - torch.arange(len(self))

    @property
    def t2d(self) -> Tensor:
        """bool [target_size]: whether each target token is in the map."""
        return torch.zeros(self.target_size, dtype=torch.bool).index_fill_(0, self.token_ids, True)

    def coverage(self, tokens: Tensor) -> float:
        """Returns the share of these target `tokens` that the draft can propose."""
        return float(self.t2d[tokens.cpu()].float().mean())
