"""Measures the log-prob gap under slime, on a few samples of each batch: the trainer's side."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from specroll.slime import shared_store
from specroll.slime.logit_masks import all_tokens
from specroll.slime.shared_store import GapRequest
from specroll_core.megatron_utils import (
    boundaries_of,
    context_group,
    rows_of_sequences,
    unwrapped,
    vocabulary_shard,
)


class GapHook:
    """A forward hook that sends the log-probs of the requested tokens to the rollout manager."""

    def __init__(self, request: GapRequest, temperature: float, vocab_size: int) -> None:
        self._request, self._wanted = request, dict(request.positions)
        self._temperature = 1.0 if request.is_raw else temperature
        self._vocab_size = vocab_size

    def install(self, model: Sequence[Any], hooks: ExitStack) -> None:
        """Hooks the last stage, before or after the grammar's masks, until `hooks` is closed."""
        for chunk in map(unwrapped, model):
            if chunk.post_process:
                hooks.enter_context(
                    chunk.register_forward_hook(
                        self, with_kwargs=True, prepend=self._request.is_raw
                    )
                )

    def _log_probs(self, shard: Tensor, tokens: Tensor) -> list[float]:
        """Computes log-probs from this rank's vocabulary shard. Its tensor-parallel peers join."""
        from megatron.core import parallel_state

        group = parallel_state.get_tensor_model_parallel_group()
        ids = (
            torch.arange(shard.shape[1], device=shard.device) + vocabulary_shard() * shard.shape[1]
        )
        logits = (shard.float() / self._temperature).masked_fill_(
            ids >= self._vocab_size, -torch.inf
        )
        chosen = logits.where(ids == tokens.to(ids.device)[:, None], 0).sum(1)
        own = torch.stack([chosen, logits.logsumexp(1)])
        shards = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(shards, own, group=group)
        chosen, totals = torch.stack(shards, 1)
        log_probs: list[float] = (chosen.sum(0) - totals.logsumexp(0)).tolist()
        return log_probs

    def _score_row(self, tokens: Tensor, boundaries: Tensor | None, logits: Tensor) -> None:
        group = context_group()
        for rows in rows_of_sequences(len(tokens), boundaries, group.size()):
            key = shared_store.key_of(tokens[rows])
            if key not in self._wanted:
                continue
            positions = torch.tensor(self._wanted.pop(key))
            scoring = rows[positions - 1] - group.rank() * len(logits)
            is_own = (scoring >= 0) & (scoring < len(logits))
            positions, scoring = positions[is_own], scoring[is_own].to(logits.device)
            if not len(positions):
                continue
            log_probs = self._log_probs(logits[scoring], tokens[rows[positions]])
            if vocabulary_shard() == 0:
                places = ((key, at) for at in positions.tolist())
                found = dict(zip(places, log_probs, strict=True))
                shared_store.report_log_probs(self._request.rollout_id, found)

    def __call__(self, chunk: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        # A pass without gradients is the next iteration's, and may be the reference model's.
        if not (self._wanted and torch.is_grad_enabled()):
            return
        shards = chunk.config.tensor_model_parallel_size
        if output.dim() != 3 or output.shape[-1] * shards < self._vocab_size:
            return  # a fused loss returns no logits
        boundaries = boundaries_of(kwargs.get("packed_seq_params"))
        for own_tokens, logits in zip(kwargs["input_ids"], output.detach(), strict=True):
            self._score_row(all_tokens(own_tokens), boundaries, logits)
