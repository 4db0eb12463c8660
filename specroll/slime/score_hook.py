"""Scores some of a batch's tokens for the checks of the gap and of sampling: the trainer's side."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from specroll.slime import shared_store
from specroll.slime.logit_masks import LogitRow, logit_rows
from specroll.slime.shared_store import ScoreChannel, ScoreRequest
from specroll_core.megatron_utils import unwrapped, vocabulary_shard
from specroll_core.surprisal import nucleus_surprisals, surprisals

_ROWS_PER_CHUNK = 64


class ScoreHook:
    """A forward hook that sends the scores of the requested tokens to the rollout manager."""

    def __init__(
        self, channel: ScoreChannel, request: ScoreRequest, args: Namespace, vocab_size: int
    ) -> None:
        self._channel, self._request, self._wanted = channel, request, dict(request.positions)
        self._args, self._vocab_size = args, vocab_size

    def install(self, model: Sequence[Any], hooks: ExitStack) -> None:
        """Hooks the last stage, before or after the grammar's masks, until `hooks` is closed."""
        for chunk in map(unwrapped, model):
            if chunk.post_process:
                hooks.enter_context(
                    chunk.register_forward_hook(
                        self, with_kwargs=True, prepend=self._request.is_raw
                    )
                )

    def _scores(self, shard: Tensor, tokens: Tensor) -> Tensor:
        """Scores a few rows of this rank's vocabulary shard. Its tensor-parallel peers join."""
        from megatron.core import parallel_state

        group, args = parallel_state.get_tensor_model_parallel_group(), self._args
        shards = [torch.empty_like(shard) for _ in range(group.size())]
        dist.all_gather(shards, shard, group=group)
        logits = torch.cat(shards, 1)[:, : self._vocab_size]
        if self._request.is_raw:
            return surprisals(logits, tokens, 1.0)
        top_p, top_k = getattr(args, "rollout_top_p", 1), max(0, getattr(args, "rollout_top_k", 0))
        if top_p < 1 or top_k:
            return nucleus_surprisals(logits, tokens, args.rollout_temperature, top_p, top_k)
        return surprisals(logits, tokens, args.rollout_temperature)

    def _score(self, row: LogitRow) -> None:
        places: list[tuple[bytes, int]] = []
        rows, tokens = [], []
        for number, sequence in enumerate(row.sequences):
            key = shared_store.key_of(sequence)
            if key in self._wanted:
                positions = torch.tensor(self._wanted.pop(key))
                own, own_rows = row.scoring(number, positions)
                places += [(key, at) for at in positions[own].tolist()]
                rows.append(own_rows)
                tokens.append(sequence[positions[own]])
        if not places:
            return
        device = row.logits.device
        chunks = (torch.cat(each).to(device).split(_ROWS_PER_CHUNK) for each in (rows, tokens))
        scores = [self._scores(row.logits[at], ids) for at, ids in zip(*chunks, strict=True)]
        if vocabulary_shard() == 0:
            found = dict(zip(places, torch.cat(scores).tolist(), strict=True))
            self._channel.answer(self._request.rollout_id, found)

    def __call__(self, chunk: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        # A pass without gradients is the next iteration's, and may be the reference model's.
        if not (self._wanted and torch.is_grad_enabled()):
            return
        shards = chunk.config.tensor_model_parallel_size
        if output.dim() != 3 or output.shape[-1] * shards < self._vocab_size:
            return  # a fused loss returns no logits
        for row in logit_rows(kwargs, output):
            self._score(row)
