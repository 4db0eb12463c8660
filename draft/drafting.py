"""Describes what an engine drafts in a verify step, and by which rule it accepts tokens."""

from dataclasses import dataclass

import torch

from draft.accept import GREEDY, REJECTION, AcceptRule
from specroll_core.errors import DraftError


@dataclass(frozen=True)
class Drafting:
    """SGLang's speculation settings, which training and predictions of accept length must match.

    Raises:
        DraftError: SGLang cannot draft this way.
    """

    steps: int = 3
    """The depth of the chain or tree of draft tokens."""
    topk: int = 1
    """The branches that each step keeps. 1 gives a chain."""
    draft_tokens: int | None = None
    """The tokens that a step verifies, with the one that is not drafted. See `verified_tokens`."""
    rule: AcceptRule = GREEDY
    lookup: bool = False
    """Whether tokens that followed similar places in the context are mixed into a chain."""
    blocks: bool = True
    """Whether rejection sampling judges a chain as a whole, by block verification."""

    def __post_init__(self) -> None:
        if self.steps < 1 or self.topk < 1:
            raise DraftError("The draft's steps and top-k must be at least 1.")
        if self.rule == REJECTION and self.topk > 1:
            raise DraftError("Rejection sampling needs a chain. Turn it off, or set top-k to 1.")
        if self.lookup and self.topk > 1:
            raise DraftError("Lookup needs a chain. Turn it off, or set top-k to 1.")
        if not self.steps < self.verified_tokens <= self._nodes:
            allowed = f"{self.steps + 1} to {self._nodes}" if self.topk > 1 else self._nodes
            raise DraftError(
                f"{self.steps} steps with top-k {self.topk} verify {allowed} draft tokens, not "
                f"{self.draft_tokens}. Change that number, or leave it out."
            )

    @property
    def _nodes(self) -> int:
        return 1 + self.topk + (self.steps - 1) * self.topk**2

    @property
    def verified_tokens(self) -> int:
        """`draft_tokens`, or by default a whole chain, or twice that many tokens of a tree."""
        return self.draft_tokens or min(self._nodes, 2 * (self.steps + 1))


@dataclass(frozen=True)
class LossConfig:
    """The rollout settings that the loss must match, and its precision."""

    drafting: Drafting
    temperature: float
    """The policy's sampling temperature."""
    dtype: torch.dtype | None = None
    """The dtype of matrix products. By default bfloat16 on a GPU, and float32 on a CPU."""
