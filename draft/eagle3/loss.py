"""Computes a draft's distillation loss and its gradient, on one sequence at a time."""

import torch
from torch import Tensor

from draft.eagle3.model import Branches, Context
from draft.eagle3.unroll import Unroller
from draft.features import Features

STEP_DECAY = 0.8


class Objective(Unroller):
    """Computes the loss of a draft network against its target."""

    def _chunk(
        self, features: Features, context: Context, anchors: Tensor
    ) -> tuple[Tensor, Tensor]:
        chains = self._chains(features, anchors)
        teacher, teacher_rows = self._teacher(features, chains)
        branches = Branches.at(context, anchors.to(self._device))
        live = torch.arange(len(anchors), device=self._device)
        loss, total = teacher.new_zeros(()), teacher.new_zeros(())
        for step, wanted in enumerate(chains.wanted):
            live = live[kept := (wanted[live] >= 0).nonzero()[:, 0]]
            branches, logits = self._step(branches.take(kept), chains.read[step, live])
            loss = (
                loss
                - STEP_DECAY**step
                * (teacher[teacher_rows[step, live]] * self._log_probs(logits)).sum()
            )
            total += STEP_DECAY**step * len(live)
        return loss, total

    @torch.enable_grad()
    def backward(self, features: Features, anchors: Tensor) -> Tensor:
        """Accumulates the weighted loss's gradient, and returns [loss, sum of weights].

        Each chunk's backward pass runs before the next chunk begins.
        """
        context = self._context(features, int(anchors.max()) + 1)
        leaves = Context(*(tensor.detach().requires_grad_() for tensor in context))
        sums = torch.zeros(2, device=self._device)
        for chunk in self._chunks(anchors):
            loss, weight = self._chunk(features, leaves, chunk)
            loss.backward()
            sums += torch.stack([loss.detach(), weight])
        torch.autograd.backward(context, [leaf.grad for leaf in leaves])
        return sums
