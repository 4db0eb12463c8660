"""Unwraps Megatron models, locates sequences in micro-batches, and runs forward-only passes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, repeat
from typing import Any

import torch
from torch import Tensor, nn


def unwrapped(chunk: nn.Module) -> Any:
    """Returns the model inside any wrappers around `chunk`."""
    while isinstance(inner := getattr(chunk, "module", None), nn.Module):  # DDP, Float16Module
        chunk = inner
    return chunk


def boundaries_of(packed: Any) -> Tensor | None:
    """Returns the boundaries of packed sequences, or None if `packed` is None.

    `packed` is Megatron's `PackedSeqParams`. Tokens are counted over all context-parallel ranks.
    """
    if packed is None:
        return None
    padded = packed.cu_seqlens_q_padded
    ends: Tensor = packed.cu_seqlens_q if padded is None else padded
    return ends.to("cpu", copy=True)


def rows_of_sequences(length: int, boundaries: Tensor | None, cp_size: int) -> list[Tensor]:
    """Returns each sequence's rows, in token order, in a micro-batch gathered over CP ranks.

    The context-parallel (CP) shards must be concatenated in rank order. Megatron cuts a sequence
    into twice as many pieces as there are ranks. Rank r holds piece r, and then piece r from the
    end.
    """
    edges = [0, length] if boundaries is None else boundaries.tolist()
    spans = [(start, stop) for start, stop in pairwise(edges) if stop > start]
    if cp_size == 1:
        return [torch.arange(start, stop) for start, stop in spans]
    rank_starts = torch.arange(cp_size)[:, None] * (length // cp_size)
    found = []
    for start, stop in spans:
        early, late = (rank_starts + torch.arange(start // cp_size, stop // cp_size)).chunk(2, 1)
        found.append(torch.cat([early.flatten(), late.flip(0).flatten()]))
    return found


def context_group() -> Any:
    """Returns Megatron's context-parallel process group."""
    from megatron.core import parallel_state

    return parallel_state.get_context_parallel_group()


def data_group() -> Any:
    """Returns Megatron's data-parallel process group."""
    from megatron.core import parallel_state

    return parallel_state.get_data_parallel_group()


def vocabulary_shard() -> int:
    """Returns the index of this rank's vocabulary shard, which is its tensor-parallel rank."""
    from megatron.core import parallel_state

    return int(parallel_state.get_tensor_model_parallel_rank())


@torch.no_grad()
def forward_only(chunks: Sequence[Any], inputs: Mapping[str, Any]) -> None:
    """Runs `inputs` through Megatron's pipeline schedule without gradients.

    They are repeated once for each pipeline stage, because an interleaved schedule needs that many
    micro-batches.
    """
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def step(data: Any, model: Any) -> tuple[Any, Any]:
        return model(**next(data)), lambda output, non_loss_data: None

    size, length = inputs["input_ids"].shape
    get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=[repeat(inputs) for _ in chunks],
        model=list(chunks),
        num_microbatches=parallel_state.get_pipeline_model_parallel_world_size(),
        seq_length=length,
        micro_batch_size=size,
        forward_only=True,
        collect_non_loss_data=True,
    )
