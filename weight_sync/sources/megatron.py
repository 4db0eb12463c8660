"""Reads a megatron-core GPTModel under tensor, pipeline, expert and data parallelism.

Every rank lists the shards that it holds. Then one owner of each shard sends it to rank 0, a
parameter at a time, so no other rank allocates anything and the kind of parallelism doesn't matter.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from draft.capture.megatron_utils import unwrapped
from sglang_bridge.protocol import TargetModelInfo
from weight_sync.errors import SourceError
from weight_sync.sources.base import Named
from weight_sync.sources.hf_names import HEAD
from weight_sync.sources.megatron_names import Cut, Rule, Sizes, convert, layer_rule, outer_rule

# With any of these, the same names hold numbers that mean something else.
_UNSUPPORTED = ("layernorm_zero_centered_gamma", "rotary_interleaved", "attention_output_gate")
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")


@dataclass(frozen=True)
class _Shard:
    """Slice `index` of the `count` tensor-parallel slices of one parameter."""

    rule: Rule
    index: int
    count: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def is_megatron(module: nn.Module) -> bool:
    """Returns whether `module` is a `GPTModel`, wrapped or not, without importing Megatron."""
    gpt = sys.modules.get("megatron.core.models.gpt")  # whoever has such a model has imported it
    return gpt is not None and isinstance(unwrapped(module), gpt.GPTModel)


def _rule(model: Any, name: str, state: Any) -> Rule | None:
    """Returns the conversion rule of a local parameter, with global layer and expert numbers."""
    if not (found := _LAYER.fullmatch(name)):
        return outer_rule(name)
    per_rank = (model.config.num_moe_experts or 0) // state.get_expert_model_parallel_world_size()
    layer = model.decoder.layers[int(found[1])].layer_number - 1
    return layer_rule(found[2], layer, state.get_expert_model_parallel_rank() * per_rank)


def _position(rule: Rule, state: Any) -> tuple[int, int]:
    """Returns the index of this rank's slice of a parameter, and the number of slices."""
    if rule.cut is Cut.WHOLE:
        return 0, 1
    if rule.is_expert:
        return (
            state.get_expert_tensor_parallel_rank(),
            state.get_expert_tensor_parallel_world_size(),
        )
    return state.get_tensor_model_parallel_rank(), state.get_tensor_model_parallel_world_size()


def _local_shards(models: Sequence[Any]) -> tuple[dict[_Shard, Tensor], list[str]]:
    """Returns this rank's shards, and the names of its parameters that have no rule."""
    from megatron.core import parallel_state

    shards, unknown = {}, []
    for model in models:
        for name, parameter in model.named_parameters():
            if (rule := _rule(model, name, parallel_state)) is None:
                unknown.append(name)
            elif rule.name != HEAD or not model.share_embeddings_and_output_weights:
                index, count = _position(rule, parallel_state)
                shard = _Shard(rule, index, count, tuple(parameter.shape), parameter.dtype)
                shards[shard] = parameter.detach()
    return shards, unknown


class MegatronSource:
    """A source that gathers a Megatron model's chunks on rank 0. Every rank must construct it.

    `without_mtp` leaves out the MTP layers, which an engine holds as its draft.
    """

    repeatable = True
    collective = True

    def __init__(self, chunks: Sequence[Any], *, without_mtp: bool = False) -> None:
        models = [unwrapped(chunk) for chunk in chunks]
        self._config = config = models[0].config
        if options := [option for option in _UNSUPPORTED if getattr(config, option, False)]:
            raise SourceError(f"A Megatron model with {options[0]} is not supported.")
        for chunk in chunks:
            # Such a model gets the optimizer's last step only during its next forward pass.
            if hasattr(chunk, "start_param_sync") and chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)
        self.device = next(models[0].parameters()).device
        self._local, unknown = _local_shards(models)
        unknown = [name for name in unknown if not (without_mtp and name.startswith("mtp."))]

        per_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(per_rank, (list(self._local), unknown))
        self._owners: dict[Rule, dict[_Shard, int]] = defaultdict(dict)
        for rank, (shards, without_rule) in enumerate(per_rank):
            if without_rule:
                raise SourceError(
                    f"Megatron's {without_rule[0]} has no Hugging Face name here. Llama, Qwen2, "
                    "Qwen3 and Qwen3-MoE are known; give any other model as named tensors."
                )
            for shard in shards:
                self._owners[shard.rule].setdefault(shard, rank)

    def _collect(self, owners: dict[_Shard, int]) -> Tensor:
        """Receives one parameter's shards on rank 0, and returns them stacked in rank order."""
        first = next(iter(owners))
        if first.count == 1 and first in self._local:
            return self._local[first][None]
        stack = torch.empty((first.count, *first.shape), dtype=first.dtype, device=self.device)
        for shard, owner in owners.items():
            if owner == 0:
                stack[shard.index] = self._local[shard]
            else:
                dist.recv(stack[shard.index], owner)
        return stack

    def _gathered(self, sizes: Sizes) -> Iterator[Named]:
        rank = dist.get_rank()
        for rule, owners in self._owners.items():
            if rank == 0:
                yield from convert(rule, self._collect(owners), sizes)
                continue
            for shard, owner in owners.items():
                if owner == rank:
                    dist.send(self._local[shard].contiguous(), 0)

    def tensors(self, served: TargetModelInfo) -> Iterator[Named]:
        config = self._config
        sizes = Sizes(config.num_attention_heads, config.num_query_groups, served.vocab_size)
        return self._gathered(sizes)
