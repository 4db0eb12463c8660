"""Stands in for Transformer Engine's layers, whose parameter names slime's converters require.

Megatron's own attention would also refuse packed sequences.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region
from megatron.core.transformer import transformer_block
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention


def _parameter(values: Tensor, config: Any, **attributes: bool) -> nn.Parameter:
    parameter = nn.Parameter(values.to(config.params_dtype))
    vars(parameter).update(attributes)
    return parameter


def _norm_weight(size: int, config: Any) -> nn.Parameter:
    return _parameter(torch.ones(size), config, sequence_parallel=config.sequence_parallel)


class Norm(nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        self.weight = _norm_weight(hidden_size, config)


class NormLinear(ColumnParallelLinear):  # type: ignore[misc]
    def __init__(self, input_size: int, *args: Any, config: Any, **options: Any) -> None:
        super().__init__(input_size, *args, config=config, **options)
        self.layer_norm_weight = _norm_weight(input_size, config)

    def forward(self, states: Tensor) -> Any:
        weight, eps = self.layer_norm_weight, self.config.layernorm_epsilon
        return super().forward(rms_norm(states, list(weight.shape), weight, eps))


class GroupedLinear(nn.Module):
    """One linear layer of each local expert, as `weight0`, `weight1` and so on."""

    def __init__(self, experts: int, inputs: int, outputs: int, *, config: Any, **_: Any) -> None:
        super().__init__()
        is_dense = config.expert_model_parallel_size == 1
        for index in range(experts):
            weight = _parameter(torch.zeros(outputs, inputs), config, allreduce=is_dense)
            self.register_parameter(f"weight{index}", weight)

    def forward(self, states: Tensor, tokens_per_expert: list[int]) -> tuple[Tensor, None]:
        return torch.cat(
            list(map(linear, states.split(tokens_per_expert), self.parameters()))
        ), None

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any = (), **_: Any) -> Any:
        weights = dict(self.named_parameters())
        group, depth = parallel_state.get_expert_model_parallel_group(), len(sharded_offsets)
        return {
            prefix + name: ShardedTensor.from_rank_offsets(
                f"{prefix}weight",
                weight,
                *sharded_offsets,
                (depth, group.rank() * len(weights) + index, group.size() * len(weights)),
                replica_id=(0, 0, parallel_state.get_expert_data_parallel_rank()),
                prepend_axis_num=depth + 1,
            )
            for index, (name, weight) in enumerate(weights.items())
        }


def zigzag(sequence: Tensor, rank: int, size: int) -> Tensor:
    """Returns the part of a sequence that one context-parallel rank holds."""
    pieces = sequence.tensor_split(2 * size)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


class Attention(nn.Module):
    """Causal attention within each packed sequence, over all context-parallel ranks' keys."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        group = parallel_state.get_context_parallel_group()
        size, edges = group.size(), options["packed_seq_params"].cu_seqlens_q.long()
        spans = [torch.arange(start, stop) for start, stop in pairwise(edges.tolist())]
        held = [torch.cat([zigzag(span, rank, size) for span in spans]) for rank in range(size)]
        mine, every = held[group.rank()][:, None], torch.cat(held)
        same = torch.bucketize(every, edges, right=True) == torch.bucketize(mine, edges, right=True)
        key, value = (gather_from_sequence_parallel_region(t, group=group) for t in (key, value))
        q, k, v = (t.movedim(0, -2)[None].float() for t in (query, key, value))
        out = scaled_dot_product_attention(q, k, v, (every <= mine) & same, enable_gqa=True)
        return out[0].movedim(-2, 0).contiguous().to(query.dtype)


class SpecProvider(LocalSpecProvider):  # type: ignore[misc]
    """The parts from which Megatron builds an MTP layer and the final norm."""

    def layer_norm(self, *_: Any, **__: Any) -> type:
        return Norm


def layer_spec(*, num_experts: int | None = None, qk_layernorm: bool = False, **_: Any) -> Any:
    """Returns the spec of a Llama- or Qwen-style layer, dense or MoE."""
    transformer_block.LayerNormImpl = gpt_layer_specs.TENorm = Norm
    spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=num_experts)
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.sharded_state_dict_keys_map = {}
    layer.input_layernorm = IdentityOp
    attention.linear_qkv, attention.core_attention = NormLinear, Attention
    if qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = Norm
    # megatron-core 0.16 describes an MLP with a ModuleSpec, and 0.20 with a partial.
    is_partial = isinstance(layer.mlp, partial)
    mlp = layer.mlp.keywords["submodules"] if is_partial else layer.mlp.submodules
    if num_experts:
        linears = MLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
        mlp.experts = (partial if is_partial else ModuleSpec)(TEGroupedMLP, submodules=linears)
        layer.pre_mlp_layernorm = Norm
    else:
        layer.pre_mlp_layernorm, mlp.linear_fc1 = IdentityOp, NormLinear
    return spec
