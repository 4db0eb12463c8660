"""Computes a draft's distillation loss and its gradient, on one sequence at a time.

A chain is trained up to and including the step at which verification would fail. An engine never
uses the steps after that, so depth costs only as much as the draft can make use of.
"""

from typing import Any

import torch
from torch import Tensor

from draft.eagle3.model import Context
from draft.eagle3.replay import Replay
from draft.features import Features
from specroll_core.vocab import VocabMap

STEP_DECAY = 0.8
_LIKELY = 0.5


class _SoftCrossEntropy(torch.autograd.Function):
    """Computes the sum of cross-entropies against the teacher's probabilities.

    It keeps one tensor of the logits' size for the backward pass, where autograd keeps three.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, teacher: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1, torch.float32)
        loss: Tensor = -torch.linalg.vecdot(teacher, log_probs).sum()
        ctx.gradient = log_probs.exp_().sub_(teacher).to(logits.dtype)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.mul_(scale), None


class Eagle3Objective(Replay):
    """Adds training to the replay, which makes it a `draft.base.Objective`."""

    @torch.no_grad()
    def _is_accepted(self, logits: Tensor, target: Tensor, wanted: Tensor) -> Tensor:
        """Returns whether each step proposes the policy's token, so that its chain goes on."""
        own = logits.gather(1, wanted[:, None])
        is_proposed = (logits > own).sum(1) < self._drafting.topk
        rule = self._drafting.rule
        if not rule.samples:
            return is_proposed
        # A threshold, and not a draw, so that a resumed run repeats.
        return is_proposed | (rule.chances(logits, target, wanted, self._temperature) > _LIKELY)

    def _chunk(self, features: Features, context: Context, anchors: Tensor) -> tuple[Tensor, float]:
        """Returns the weighted loss, and the sum of its weights."""
        chains = self._chains(features, anchors)
        teacher, teacher_rows = self._teacher(features, chains)
        branches = self._branches(features, context, anchors)
        live = torch.arange(len(anchors), device=self._device)
        goes_on = torch.ones_like(live, dtype=torch.bool)
        loss, weight = teacher.new_zeros(()), 0.0
        for step, wanted in enumerate(chains.wanted):
            kept = (goes_on & (wanted[live] >= 0)).nonzero()[:, 0]
            if not len(kept):
                break
            live = live[kept]
            branches, logits = self._step(branches.take(kept), chains.read[step, live])
            target = teacher[teacher_rows[step, live]]
            loss = loss + STEP_DECAY**step * _SoftCrossEntropy.apply(self._served(logits), target)
            weight += STEP_DECAY**step * len(live)
            goes_on = self._is_accepted(logits, target, wanted[live])
        return loss, weight

    @torch.enable_grad()
    def backward(self, features: Features, anchors: Tensor) -> Tensor:
        """Runs each chunk's backward pass before the next chunk begins."""
        context = self._context(features, int(anchors.max()) + 1)
        leaves = Context(*(tensor.detach().requires_grad_() for tensor in context))
        sums = torch.zeros(2, device=self._device)
        for chunk in self._chunks(anchors):
            loss, weight = self._chunk(features, leaves, chunk)
            if weight:
                loss.backward()
                sums += torch.stack([loss.detach(), loss.new_tensor(weight)])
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
