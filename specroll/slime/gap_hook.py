"""Measures the log-prob gap under slime, on a few samples of each batch: the trainer's side."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from specroll.slime import shared_store
from specroll.slime.logit_masks import LogitRow, logit_rows
from specroll.slime.shared_store import GapRequest
from specroll_core.megatron_utils import unwrapped, vocabulary_shard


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

    def _log_probs(self, shard: Tensor, ids: Tensor, tokens: Tensor) -> list[float]:
        """Computes log-probs from this rank's vocabulary shard. Its tensor-parallel peers join."""
        from megatron.core import parallel_state

        group = parallel_state.get_tensor_model_parallel_group()
        logits = shard.float() / self._temperature
        logits.masked_fill_(ids >= self._vocab_size, -torch.inf)
        chosen = logits.where(ids == tokens.to(ids.device)[:, None], 0).sum(1)
        own = torch.stack([chosen, logits.logsumexp(1)])
        shards = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(shards, own, group=group)
        chosen, totals = torch.stack(shards, 1)
        log_probs: list[float] = (chosen.sum(0) - totals.logsumexp(0)).tolist()
        return log_probs

    def _score(self, row: LogitRow) -> None:
        for sequence, tokens in enumerate(row.sequences):
            key = shared_store.key_of(tokens)
            if key not in self._wanted:
                continue
            positions = torch.tensor(self._wanted.pop(key))
            own, rows = row.scoring(sequence, positions)
            if not len(own):
                continue
            log_probs = self._log_probs(row.logits[rows], row.token_ids, tokens[positions[own]])
            if vocabulary_shard() == 0:
                places = ((key, at) for at in positions[own].tolist())
                found = dict(zip(places, log_probs, strict=True))
                shared_store.LOG_PROBS.add((self._request.rollout_id, found))

    def __call__(self, chunk: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        # A pass without gradients is the next iteration's, and may be the reference model's.
        if not (self._wanted and torch.is_grad_enabled()):
            return
        shards = chunk.config.tensor_model_parallel_size
        if output.dim() != 3 or output.shape[-1] * shards < self._vocab_size:
            return  # a fused loss returns no logits
        for row in logit_rows(kwargs, output):
            self._score(row)
