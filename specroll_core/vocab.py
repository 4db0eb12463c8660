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
        """Builds the map from a checkpoint's `d2t` tensor.

        Args:
            d2t: The offsets, such that target id = draft id + d2t[draft id].
            target_size: The size of the target's vocabulary.

        Returns:
            The map.

        Raises:
            DraftError: The offsets do not give distinct tokens of the target.
        """
        return cls(d2t.cpu() + torch.arange(d2t.numel()), target_size)

    @classmethod
    def most_frequent(cls, counts: Tensor, size: int) -> "VocabMap":
        """Builds a map of the most frequent tokens.

        Ties go to low ids, which a BPE vocabulary gives to its commonest tokens.

        Args:
            counts: The count of each token in the target's vocabulary.
            size: The number of tokens to keep.

        Returns:
            The map, in ascending order of token id.
        """
        ranked = counts.argsort(descending=True, stable=True)
        return cls(ranked[:size].sort().values, len(counts))

    def reselected(self, counts: Tensor) -> "VocabMap":
        """Selects the most frequent tokens again. Ties go to tokens that are already in the map.

        Args:
            counts: The count of each token in the target's vocabulary.

        Returns:
            A new map of the same size, in ascending order of token id.
        """
        counts = counts.cpu()
        members_first = self.t2d.int().argsort(descending=True, stable=True)
        ranked = members_first[counts[members_first].argsort(descending=True, stable=True)]
        return VocabMap(ranked[: len(self)].sort().values, self.target_size)

    def rows_of(self, token_ids: Tensor) -> Tensor:
        """Maps target tokens to rows of the draft's head.

        Args:
            token_ids: Ids in the target's vocabulary.

        Returns:
            The row of each token, or -1 if it is not in the map.
        """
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
        """Measures how much of a text the draft's vocabulary covers.

        Args:
            tokens: Ids in the target's vocabulary.

        Returns:
            The share of `tokens` that the draft can propose, from 0 to 1.
        """
        return float(self.t2d[tokens.cpu()].float().mean())
