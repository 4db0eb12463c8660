"""Replays an engine's drafting on a finished sequence, to predict its accept length."""

import torch
from torch import Tensor

from draft.accept import RULES, histogram_of
from draft.eagle3.model import Context
from draft.eagle3.unroll import Chains, Support, Unroller, cross_entropies
from draft.features import Features

_NEGLIGIBLE = 0.01
"""A chain that is less likely than this to be accepted so far is not followed further."""


class Replay(Unroller):
    """Predicts how many draft tokens an engine's verify steps accept, and measures the loss."""

    def _chain(
        self, features: Features, support: Support, context: Context, anchors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns how likely a chain is to be accepted so far, and the first step's losses.

        The chances are [rules, steps, anchors].
        """
        chains = self._chains(features, anchors)
        teacher, teacher_rows = self._teacher(features, support, chains)
        reached = torch.zeros(len(RULES), *chains.wanted.shape, device=self._device)
        branches = self._branches(features, context, anchors)
        live, losses = torch.arange(len(anchors), device=self._device), teacher.new_zeros(0)
        products = torch.ones_like(reached[:, 0])
        for step, wanted in enumerate(chains.wanted):
            is_open = wanted[live] >= 0
            if step:
                is_open &= reached[:, step - 1, live].sum(0) > _NEGLIGIBLE
            kept = is_open.nonzero()[:, 0]
            if not len(kept):
                break
            live = live[kept]
            branches, states = self._step(branches.take(kept), chains.read[step, live])
            proposal = self._proposal(self._logits(states), support, chains.lengths[step, live])
            target, columns = teacher[teacher_rows[step, live]], support.column_of[wanted[live]]
            chances = torch.stack([r.chances(proposal, target, columns) for r in RULES.values()])
            products[:, live] *= chances if self._drafting.blocks else chances.clamp(max=1)
            reached[:, step, live] = products[:, live].clamp(max=1)
            if step:
                reached[:, step] = reached[:, step].minimum(reached[:, step - 1])
            else:
                losses = cross_entropies(proposal, target)
        return reached, losses

    def _gumbel_noise(self, features: Features, chains: Chains) -> tuple[Tensor, Tensor]:
        """Returns noise under which the policy picks its tokens, and the row of each of `chains`.

        An engine's own noise is not known, so this is a draw from what it may have been.
        """
        support = self._support(features)
        policy, rows = self._teacher(features, support, chains)
        is_wanted = chains.wanted >= 0
        # Seeded, so that two drafts are compared under the same noise.
        generator = torch.Generator(self._device).manual_seed(len(features.tokens) + len(policy))
        draws = torch.empty_like(policy).exponential_(generator=generator)
        lowest = policy.new_empty(len(policy), 1).exponential_(generator=generator)
        # Over its probability, the winner's draw is the lowest, and each other exceeds that.
        draws[rows[is_wanted], support.column_of[chains.wanted[is_wanted]]] = 0
        draws = draws.addcmul_(policy, lowest)[:, : len(self._token_ids)]
        return -draws.clamp(min=2.0**-32).log(), rows

    def _tree(self, features: Features, context: Context, anchors: Tensor) -> Tensor:
        """Returns whether the tree from each anchor holds the policy's tokens, up to each depth."""
        count, topk, chains = len(anchors), self._drafting.topk, self._chains(features, anchors)
        branches, read = self._branches(features, context, anchors), chains.read[0]
        scores = torch.ones(count, 1, device=self._device)
        is_right = torch.ones_like(scores, dtype=torch.bool)
        all_scores, all_right = [], []
        noise = self._gumbel_noise(features, chains) if self._drafting.rule.samples else None
        for step, wanted in enumerate(chains.wanted):
            branches, states = self._step(branches, read)
            width = scores.shape[1]
            logits = self._logits(states).float().view(count, width, -1)
            if noise:
                logits = logits + noise[0][noise[1][step], None]
            probs, rows = logits.softmax(-1).topk(topk)
            tokens = self._token_ids[rows]
            all_scores.append((scores[..., None] * probs).flatten(1))
            all_right.append((is_right[..., None] & (tokens == wanted[:, None, None])).flatten(1))
            scores, best = all_scores[-1].topk(topk)
            is_right = all_right[-1].gather(1, best)
            read = tokens.flatten(1).gather(1, best).flatten()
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
    def measure(self, features: Features, anchors: Tensor) -> tuple[dict[str, list[float]], Tensor]:
        context, support = self._context(features, int(anchors.max()) + 1), self._support(features)
        chunks = [self._chain(features, support, context, chunk) for chunk in self._chunks(anchors)]
        chains, losses = (torch.cat(parts, -1) for parts in zip(*chunks, strict=True))
        reached = dict(zip(RULES, chains, strict=True))
        if self._drafting.topk > 1:
            reached[self._drafting.rule.name] = self._trees(features, context, anchors)
        return {name: histogram_of(anchors, chances) for name, chances in reached.items()}, losses

    @torch.no_grad()
    def accept_histogram(self, features: Features, anchors: Tensor) -> list[float]:
        if self._drafting.rule.samples or self._drafting.lookup:
            histograms, _ = self.measure(features, anchors)
            return histograms[self._drafting.rule.name]
        context = self._context(features, int(anchors.max()) + 1)
        return histogram_of(anchors, self._trees(features, context, anchors))
