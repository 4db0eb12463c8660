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
    """Whether the draft samples at the policy's temperature, or else ranks its tokens."""

    def server_args(self) -> dict[str, object]:
        """Returns SGLang's arguments for it, by their names in Python. A switch is `True`."""
        return {}

    @abstractmethod
    def chances(self, proposal: Tensor, policy: Tensor, wanted: Tensor) -> Tensor:
        """Returns the chance that each `wanted` token, which the policy sampled, was drafted.

        The draft's `proposal` and the `policy` are probabilities, of [tokens, vocabulary].
        A result above 1 is a surplus, which block verification spends on the chain's next tokens.
        """


class Greedy(AcceptRule):
    def chances(self, proposal: Tensor, policy: Tensor, wanted: Tensor) -> Tensor:
        return (proposal.argmax(-1) == wanted).float()


class Rejection(AcceptRule):
    def server_args(self) -> dict[str, object]:
        return {"speculative_use_rejection_sampling": True}

    def chances(self, proposal: Tensor, policy: Tensor, wanted: Tensor) -> Tensor:
        draft, target = (probs.gather(1, wanted[:, None])[:, 0] for probs in (proposal, policy))
        return (draft / target).nan_to_num(0.0, posinf=1.0)


class Coupled(AcceptRule):
    """Draft and target each take the argmax of their log-probs plus the same Gumbel noise."""

    def chances(self, proposal: Tensor, policy: Tensor, wanted: Tensor) -> Tensor:
        draft, target = (probs.gather(1, wanted[:, None]) for probs in (proposal, policy))
        return (1 / torch.maximum(policy, proposal * (target / draft)).sum(1)).nan_to_num(0.0)


COUPLED = Coupled("coupled", samples=True)
GREEDY, REJECTION = Greedy("greedy"), Rejection("rejection", samples=True)
RULES: dict[str, AcceptRule] = {rule.name: rule for rule in (GREEDY, REJECTION, COUPLED)}


def rule_for(rejection_sampling: bool, *, couples: bool = False) -> AcceptRule:
    """Returns the rule that the user's settings choose. Trees and reproducible engines couple."""
    if rejection_sampling:
        return REJECTION
    return COUPLED if couples else GREEDY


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
