"""Computes a draft's distillation loss and its gradient, on one sequence at a time.

A chain is trained up to and including the step at which verification would fail. An engine never
uses the steps after that, so depth costs only as much as the draft can make use of.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from draft.eagle3.model import Context
from draft.eagle3.replay import Replay
from draft.eagle3.unroll import Support, cross_entropies
from draft.features import Features
from specroll_core.vocab import VocabMap

STEP_DECAY = 0.8
CROSS_ENTROPY_WEIGHT = 0.1
"""Beside the total variation, which gives next to no gradient to a token that the draft misses."""
NETWORK_WEIGHT = 0.03
"""Of the network's own cross-entropy. Without it, the network leaves repetitive text wholly to
lookup, and is then of no use to an engine that has none."""
_LIKELY = 0.5


class Eagle3Objective(Replay):
    """Adds training to the replay, which makes it a `draft.base.Objective`."""

    def _losses(self, logits: Tensor, proposal: Tensor, teacher: Tensor) -> Tensor:
        losses = cross_entropies(proposal, teacher)
        if self._drafting.rule.samples:
            # The total variation is the chance that a sampled token is rejected.
            losses = (teacher - proposal).relu().sum(1) + CROSS_ENTROPY_WEIGHT * losses
        if self._drafting.lookup:
            alone = cross_entropy(logits.float(), teacher[:, : logits.shape[1]], reduction="none")
            losses = losses + NETWORK_WEIGHT * alone
        return losses

    def _is_accepted(self, proposal: Tensor, teacher: Tensor, wanted: Tensor) -> Tensor:
        """Returns whether each step proposes the policy's token, so that its chain goes on."""
        own = proposal.gather(1, wanted[:, None])
        is_proposed = (proposal > own).sum(1) < self._drafting.topk
        rule = self._drafting.rule
        if not rule.samples:
            return is_proposed
        # A threshold, and not a draw, so that a resumed run repeats.
        return is_proposed | (rule.chances(proposal, teacher, wanted) > _LIKELY)

    def _chunk(
        self, features: Features, support: Support, context: Context, anchors: Tensor
    ) -> Tensor:
        """Runs the backward pass of the weighted loss, and returns [loss, sum of weights]."""
        chains = self._chains(features, anchors)
        teacher, teacher_rows = self._teacher(features, support, chains)
        branches = self._branches(features, context, anchors)
        live = torch.arange(len(anchors), device=self._device)
        goes_on = torch.ones_like(live, dtype=torch.bool)
        total, weight, outputs, gradients = teacher.new_zeros(()), 0.0, [], []
        for step, wanted in enumerate(chains.wanted):
            kept = (goes_on & (wanted[live] >= 0)).nonzero()[:, 0]
            if not len(kept):
                break
            live = live[kept]
            branches, states = self._step(branches.take(kept), chains.read[step, live])
            # Each step has its own backward pass through the head, so its distributions are freed.
            leaf = states.detach().requires_grad_()
            logits = self._logits(leaf)
            proposal = self._proposal(logits, support, chains.lengths[step, live])
            target = teacher[teacher_rows[step, live]]
            loss = STEP_DECAY**step * self._losses(logits, proposal, target).sum()
            loss.backward()
            outputs.append(states)
            gradients.append(leaf.grad)
            total, weight = total + loss.detach(), weight + STEP_DECAY**step * len(live)
            goes_on = self._is_accepted(proposal.detach(), target, support.column_of[wanted[live]])
        if outputs:
            torch.autograd.backward(outputs, gradients)
        return torch.stack([total, total.new_tensor(weight)])

    @torch.enable_grad()
    def backward(self, features: Features, anchors: Tensor) -> Tensor:
        """Runs each chunk's backward pass before the next chunk begins."""
        context, support = self._context(features, int(anchors.max()) + 1), self._support(features)
        leaves = Context(*(tensor.detach().requires_grad_() for tensor in context))
        sums = torch.zeros(2, device=self._device)
        for chunk in self._chunks(anchors):
            sums += self._chunk(features, support, leaves, chunk)
        if leaves.fused.grad is not None:
            torch.autograd.backward(context, [leaf.grad for leaf in leaves])
        return sums

    @torch.no_grad()
    def remap(self, vocab: VocabMap, optimizer: torch.optim.Optimizer) -> None:
        """Tokens that stay keep their rows and Adam moments. New ones get the target's rows."""
        head, token_ids = self._model.lm_head.weight, vocab.token_ids.to(self._device)
        old_rows = self._row_of[vocab.token_ids].to(self._device)
        new = old_rows < 0
        targets = self._target.head[token_ids[new]].float()
        # The target's rows do not fit a draft with another hidden size.
        starts = head.mean(0) if self._model.config.has_own_embedding else targets
        changes = [(head, starts)]
        if state := optimizer.state.get(head):
            # Adam's bias correction has worn off, so a zero second moment would cause a huge step.
            changes += [
                (state["exp_avg"], head.new_zeros(())),
                (state["exp_avg_sq"], state["exp_avg_sq"].mean(0)),
            ]
        for tensor, start in changes:
            tensor.copy_(tensor[old_rows])
            tensor[new] = start
