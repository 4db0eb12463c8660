"""The rules by which engines accept draft tokens, and their table.

In a finished sequence, the accepted draft tokens are among the ones that the policy sampled.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AcceptRule(ABC):
    """How a draft proposes its tokens, and how the target accepts them."""

    name: str
    samples: bool = False
    """Whether the draft samples a chain at the policy's temperature, or else ranks its tokens."""

    def server_args(self) -> dict[str, object]:
        """Returns SGLang's arguments for it, by their names in Python. A switch is `True`."""
        return {}

    @abstractmethod
    def chances(self, logits: Tensor, policy: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        """Returns the chance that each `wanted` token, which the policy sampled, was drafted.

        The draft's `logits` and the `policy`'s probabilities are [tokens, vocabulary].
        """


class Greedy(AcceptRule):
    def chances(self, logits: Tensor, policy: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        return (logits.argmax(-1) == wanted).float()


class Rejection(AcceptRule):
    def server_args(self) -> dict[str, object]:
        return {"speculative_use_rejection_sampling": True}

    def chances(self, logits: Tensor, policy: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        proposal = (logits.float() / temperature).softmax(-1)
        draft, target = (probs.gather(1, wanted[:, None])[:, 0] for probs in (proposal, policy))
        return (draft / target).nan_to_num(0.0).clamp(max=1)


GREEDY, REJECTION = Greedy("greedy"), Rejection("rejection", samples=True)
RULES: dict[str, AcceptRule] = {rule.name: rule for rule in (GREEDY, REJECTION)}


def rule_for(rejection_sampling: bool) -> AcceptRule:
    """Returns the rule that the user's settings choose."""
    return REJECTION if rejection_sampling else GREEDY


def histogram_of(anchors: Tensor, reached: Tensor) -> list[float]:
    """Returns the expected number of verify steps that accept 0, 1, 2... draft tokens.

    `reached[j, a]` is the chance that a step from anchor a accepts more than j. Decoding starts
    anew after each gap in `anchors`, and each step starts where the last one ended.
    """
    edges = torch.cat([torch.ones_like(reached[:1]), reached, torch.zeros_like(reached[:1])])
    histogram, previous = [0.0] * (len(reached) + 1), -2
    starts: defaultdict[int, float] = defaultdict(float)
    for anchor, chances in zip(anchors.tolist(), (-edges.diff(dim=0)).T.tolist(), strict=True):
        visits = starts[anchor] if anchor == previous + 1 else 1.0
        previous = anchor
        for accepted, chance in enumerate(chances):
            histogram[accepted] += visits * chance
            starts[anchor + accepted + 1] += visits * chance
    return histogram
