"""This process's place among Megatron's ranks, and a forward pass over all of them."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import torch


def context_group() -> Any:
    from megatron.core import parallel_state

    return parallel_state.get_context_parallel_group()


def vocabulary_shard() -> int:
    from megatron.core import parallel_state

    return int(parallel_state.get_tensor_model_parallel_rank())


@torch.no_grad()
def forward_only(chunks: Sequence[Any], inputs: Mapping[str, Any]) -> None:
    """Once for each pipeline stage, as an interleaved schedule needs that many micro-batches."""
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
