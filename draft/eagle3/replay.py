"""Replays an engine's drafting on a finished sequence, to predict its accept length.

The accepted draft tokens are the ones that the policy sampled. So a greedy draft is accepted where
it proposes those, and a sampled draft with the probability min(1, draft / target) of each.
"""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from draft.eagle3.model import Context
from draft.eagle3.unroll import Unroller
from draft.features import Features

_NEGLIGIBLE = 0.01
"""A chain that is less likely than this to be accepted so far is not followed further."""


def _histogram(anchors: Tensor, reached: Tensor) -> list[float]:
    """Returns the expected number of verify steps that accept 0, 1, 2... draft tokens.

    `reached[j, a]` is the chance that a step from anchor a accepts more than j. Decoding starts
    anew after each gap in `anchors`, and each step starts where the last one ended.
    """
    edges = torch.cat([torch.ones_like(reached[:1]), reached, torch.zeros_like(reached[:1])])
    histogram, previous = [0.0] * (len(reached) + 1), -2
    starts: defaultdict[int, float] = defaultdict(float)
    for anchor, chances in zip(anchors.tolist(), (-edges.diff(dim=0)).T.tolist(), strict=True):
        visits, previous = starts[anchor] if anchor == previous + 1 else 1.0, anchor
        for accepted, chance in enumerate(chances):
            histogram[accepted] += visits * chance
            starts[anchor + accepted + 1] += visits * chance
    return histogram


class Replay(Unroller):
    """Predicts how many draft tokens an engine's verify steps accept, and measures the loss."""

    def _chain(
        self, features: Features, context: Context, anchors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the chances for a greedy and a sampled chain, and the first step's losses."""
        chains = self._chains(features, anchors)
        teacher, teacher_rows = self._teacher(features, chains)
        greedy, sampled = torch.zeros(2, *chains.wanted.shape, device=self._device)
        branches = self._branches(features, context, anchors)
        live, losses = torch.arange(len(anchors), device=self._device), teacher.new_zeros(0)
        for step, wanted in enumerate(chains.wanted):
            is_open = wanted[live] >= 0
            if step:
                is_open &= (greedy[step - 1, live] + sampled[step - 1, live]) > _NEGLIGIBLE
            if not len(live := live[kept := is_open.nonzero()[:, 0]]):
                break
            branches, logits = self._step(branches.take(kept), chains.read[step, live])
            target = teacher[teacher_rows[step, live]]
            greedy[step, live] = (logits.argmax(-1) == wanted[live]).float()
            sampled[step, live] = self._acceptance(logits, target, wanted[live])
            if step:
                greedy[step] *= greedy[step - 1]
                sampled[step] *= sampled[step - 1]
            else:
                losses = cross_entropy(self._served(logits.float()), target, reduction="none")
        return greedy, sampled, losses

    def _tree(self, features: Features, context: Context, anchors: Tensor) -> Tensor:
        """Returns whether the tree from each anchor holds the policy's tokens, up to each depth."""
        count, topk, chains = len(anchors), self._drafting.topk, self._chains(features, anchors)
        branches, read = self._branches(features, context, anchors), chains.read[0]
        scores = torch.ones(count, 1, device=self._device)
        is_right = torch.ones_like(scores, dtype=torch.bool)
        all_scores, all_right = [], []
        for step, wanted in enumerate(chains.wanted):
            branches, logits = self._step(branches, read)
            width = scores.shape[1]
            probs, rows = logits.float().softmax(-1).view(count, width, -1).topk(topk)
            all_scores.append((scores[..., None] * probs).flatten(1))
            all_right.append((is_right[..., None] & (rows == wanted[:, None, None])).flatten(1))
            scores, best = all_scores[-1].topk(topk)
            is_right, read = all_right[-1].gather(1, best), rows.flatten(1).gather(1, best)
            read = self._token_ids[read.flatten()]
            first = width * torch.arange(count, device=self._device)[:, None]
            parents = (first + best // topk).flatten()
            # SGLang gives a branch its parent's hidden state, but leaves it its own earlier keys.
            hidden = branches.hidden[parents]
            branches = branches._replace(hidden=hidden) if step else branches.take(parents)
        candidates = torch.cat(all_scores, 1)
        chosen = candidates.topk(self._drafting.verified_tokens - 1).indices
        is_chosen = torch.zeros_like(candidates, dtype=torch.bool).scatter_(1, chosen, True)
        depths = is_chosen.split([right.shape[1] for right in all_right], 1)
        found = [(kept & right).any(1) for kept, right in zip(depths, all_right, strict=True)]
        return torch.stack(found).cumprod(0).float()

    def _trees(self, features: Features, context: Context, anchors: Tensor) -> Tensor:
        """Runs `_tree` on all anchors. A greedy chain is a tree of one branch."""
        chunks = self._chunks(anchors, self._drafting.topk)
        return torch.cat([self._tree(features, context, chunk) for chunk in chunks], 1)

    @torch.no_grad()
    def measure(
        self, features: Features, anchors: Tensor
    ) -> tuple[list[float], list[float], Tensor]:
        """Returns the accept histograms of a greedy and of a sampled draft, and the losses.

        `anchors` are ascending. The greedy draft is a tree if the engine drafts one. The losses
        are the cross-entropies of the first step.
        """
        context = self._context(features, int(anchors.max()) + 1)
        chunks = [self._chain(features, context, chunk) for chunk in self._chunks(anchors)]
        greedy, sampled, losses = (torch.cat(parts, -1) for parts in zip(*chunks, strict=True))
        if self._drafting.topk > 1:
            greedy = self._trees(features, context, anchors)
        return _histogram(anchors, greedy), _histogram(anchors, sampled), losses

    @torch.no_grad()
    def accept_histogram(self, features: Features, anchors: Tensor) -> list[float]:
        """Returns the verify steps by their accepted draft tokens, under the engine's own rule."""
        if self._drafting.rejection_sampling:
            return self.measure(features, anchors)[1]
        context = self._context(features, int(anchors.max()) + 1)
        return _histogram(anchors, self._trees(features, context, anchors))
