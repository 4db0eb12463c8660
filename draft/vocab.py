"""The map from a draft's reduced vocabulary to its target's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draft.errors import DraftError


@dataclass(frozen=True, eq=False)
class VocabMap:
    token_ids: Tensor
    """Entry i is the target token that row i of the draft's head scores."""
    target_size: int

    def __post_init__(self) -> None:
        ids = self.token_ids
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
        return cls(d2t + torch.arange(d2t.numel()), target_size)

    @classmethod
    def most_frequent(cls, counts: Tensor, size: int) -> "VocabMap":
        """Ties go to low ids, which a BPE vocabulary gives to its commonest tokens."""
        ranked = counts.argsort(descending=True, stable=True)
        return cls(ranked[:size].sort().values, len(counts))

    def reselected(self, counts: Tensor) -> "VocabMap":
        """The commonest tokens, at this size. A token keeps its place unless another beats it."""
        members_first = self.t2d.int().argsort(descending=True, stable=True)
        ranked = members_first[counts[members_first].argsort(descending=True, stable=True)]
        return VocabMap(ranked[: len(self)].sort().values, self.target_size)

    def rows_of(self, token_ids: Tensor) -> Tensor:
        """The head's row for each token, or -1."""
        rows = torch.full((self.target_size,), -1)
        rows[self.token_ids] = torch.arange(len(self))
        return rows[token_ids]

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def d2t(self) -> Tensor:
        return self.token_ids - torch.arange(len(self))

    @property
    def t2d(self) -> Tensor:
        return torch.zeros(self.target_size, dtype=torch.bool).index_fill_(0, self.token_ids, True)

    def coverage(self, tokens: Tensor) -> float:
        """The share of `tokens` that the draft can propose."""
        return float(self.t2d[tokens].float().mean())
