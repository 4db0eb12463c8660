"""A second opinion on layouts, from a table of SGLang's layers. It runs inside an engine.

It knows Llama, Qwen2, Qwen3 and Qwen3-MoE, and nothing of SGLang's loaders.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.layers import linear
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from torch import Tensor, nn

from sglang_bridge.plugin import ranks
from sglang_bridge.protocol import Shard
from sglang_bridge.weights.tensors import Tensors, dtype_name

ShardView = tuple[Shard, Tensor]
"""A slice of a checkpoint tensor, and the view of live memory that holds it."""

# Kernels for which SGLang transposes, reorders or tiles unquantised experts.
_REARRANGING = (
    "use_triton_kernels",
    "use_flashinfer_cutlass",
    "use_flashinfer_trtllm_moe",
    "w13_swiglu_interleaved",
)
# On CPU, SGLang pads these sizes with zeros until the ranks divide them. The first match counts.
_PADDED = (
    (("q_proj", "o_proj"), "num_attention_heads", "original_num_attention_heads"),
    (("k_proj", "v_proj"), "num_key_value_heads", "original_total_num_kv_heads"),
    ((".experts.",), "moe_intermediate_size", "original_moe_intermediate_size"),
    (("gate_proj", "up_proj", "down_proj"), "intermediate_size", "original_intermediate_size"),
)


@dataclass
class Tracing:
    """One rank's part of a model: views of its traced slices, and its opaque parameters."""

    views: list[ShardView] = field(default_factory=list)
    opaque: Tensors = field(default_factory=dict)


def shard_view(
    name: str, data: Tensor, dim: int = 0, start: int = 0, size: int | None = None
) -> ShardView:
    """Describes `data` as the slice from `start` along `dim` of the checkpoint tensor `name`.

    `size` is the checkpoint tensor's length in `dim`. By default, `data` is the whole tensor.
    """
    shape = list(data.shape)
    if size is not None:
        shape[dim] = size
    shard = Shard(
        name=name,
        full_shape=tuple(shape),
        dtype=dtype_name(data.dtype),
        dim=dim,
        start=start,
        stop=start + data.shape[dim],
    )
    return shard, data


def _rank_slice(name: str, data: Tensor, dim: int, size: int, replicas: int = 1) -> ShardView:
    """Describes this rank's slice of a tensor that is `size` long in `dim`, and split evenly.

    Each slice is held by `replicas` consecutive ranks.
    """
    width = data.shape[dim]
    return shard_view(name, data, dim, ranks.index() // replicas * width % size, size)


def _attention(name: str, module: Any, data: Tensor) -> Iterator[ShardView]:
    """Splits a fused QKV parameter into its query, key and value slices."""
    q, k, v = data.split([module.q_proj_shard_size, *[module.kv_proj_shard_size] * 2])
    q_size = module.total_num_heads * module.head_size
    kv_size = module.total_num_kv_heads * module.head_size
    yield _rank_slice(name.replace("qkv_proj", "q_proj"), q, 0, q_size)
    for part, rows in (("k_proj", k), ("v_proj", v)):
        yield _rank_slice(
            name.replace("qkv_proj", part), rows, 0, kv_size, module.num_kv_head_replicas
        )


def _experts(name: str, module: Any, data: Tensor) -> Iterator[ShardView]:
    """Splits a fused MoE parameter by expert. It yields nothing if a kernel rearranges them."""
    if torch.version.hip or any(getattr(module.quant_method, flag, False) for flag in _REARRANGING):
        return
    prefix, _, kind = name.rpartition(".")
    width = module.intermediate_size_per_partition
    start, size = module.moe_tp_rank * width, module.moe_tp_size * width
    for local, weight in enumerate(data):
        expert = f"{prefix}.{module.moe_ep_rank * len(data) + local}"
        if kind == "w13_weight":
            yield shard_view(f"{expert}.gate_proj.weight", weight[:width], 0, start, size)
            yield shard_view(f"{expert}.up_proj.weight", weight[width:], 0, start, size)
        elif kind == "w2_weight":
            yield shard_view(f"{expert}.down_proj.weight", weight, 1, start, size)


def _trace(name: str, module: Any, data: Tensor, static_experts: bool) -> Iterator[ShardView]:
    """Yields the checkpoint slices in one parameter, or nothing if the parameter is opaque."""
    method = getattr(module, "quant_method", None)
    if method is not None and not type(method).__name__.startswith("Unquantized"):
        return
    if getattr(module, "use_intel_amx_backend", False):  # packed
        return
    if isinstance(module, linear.QKVParallelLinear):
        yield from _attention(name, module, data)
    elif isinstance(module, linear.MergedColumnParallelLinear) and "gate_up_proj" in name:
        for part, half in zip(("gate_proj", "up_proj"), data.chunk(2), strict=True):
            yield _rank_slice(name.replace("gate_up_proj", part), half, 0, module.output_size // 2)
    elif isinstance(module, linear.RowParallelLinear):
        yield (
            _rank_slice(name, data, 1, module.input_size)
            if data.ndim == 2
            else shard_view(name, data)
        )
    elif isinstance(module, VocabParallelEmbedding):
        rows = module.shard_indices
        real = data[: rows.org_vocab_end_index - rows.org_vocab_start_index]
        yield shard_view(name, real, 0, rows.org_vocab_start_index, module.org_vocab_size)
    elif isinstance(module, RMSNorm | nn.Linear | linear.ReplicatedLinear):
        yield shard_view(name, data)
    elif type(module).__name__ == "FusedMoE" and static_experts:
        yield from _experts(name, module, data)


def _unpadded(shard: Shard, data: Tensor, config: Any) -> ShardView:
    """Removes from a slice the zero padding that SGLang adds on CPU."""
    for parts, padded, original in _PADDED:
        if any(part in shard.name for part in parts):
            is_output_bias = shard.name.endswith(("o_proj.bias", "down_proj.bias"))
            if is_output_bias or not hasattr(config, original):
                break
            size = (
                shard.full_shape[shard.dim] * getattr(config, original) // getattr(config, padded)
            )
            start, stop = min(shard.start, size), min(shard.stop, size)
            return shard_view(
                shard.name, data.narrow(shard.dim, 0, stop - start), shard.dim, start, size
            )
    return shard, data


def trace(model: Any, names: dict[str, str], static_experts: bool) -> Tracing:
    """Traces the parameters in `names`, which maps each to its name in a checkpoint.

    `static_experts` says that experts are in their default order on the ranks, and stay there.
    Otherwise they are opaque.
    """
    tracing = Tracing()
    for name, checkpoint_name in names.items():
        module, data = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name).data
        traced = _trace(checkpoint_name, module, data, static_experts)
        if views := list(traced):
            tracing.views += [_unpadded(*found, model.config) for found in views]
        else:
            tracing.opaque[checkpoint_name] = data
    return tracing
