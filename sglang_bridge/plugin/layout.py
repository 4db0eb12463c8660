"""Traces the engine's fused, sharded and padded parameters back to checkpoint tensors.

SGLang's own loaders do the writing and know nothing of this module, so a digest taken through these
views checks the loaders too. What cannot be traced with certainty is opaque, and is never wrong.
"""

import re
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

Piece = tuple[Shard, Tensor]

# Other loaders may rename, pad or transform what they load.
_TRACED = {
    "LlamaForCausalLM",
    "LlamaForCausalLMEagle3",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
}
# Kernels for which SGLang transposes, reorders or tiles unquantised experts.
_REARRANGING = (
    "use_triton_kernels",
    "use_flashinfer_cutlass",
    "use_flashinfer_trtllm_moe",
    "w13_swiglu_interleaved",
)
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("gate_proj", "up_proj"),
    "w2": ("down_proj",),
}
# On CPU, SGLang pads these sizes with zeros until the ranks divide them. The first match counts.
_PADDED = (
    (("q_proj", "o_proj"), "num_attention_heads", "original_num_attention_heads"),
    (("k_proj", "v_proj"), "num_key_value_heads", "original_total_num_kv_heads"),
    ((".experts.",), "moe_intermediate_size", "original_moe_intermediate_size"),
    (("gate_proj", "up_proj", "down_proj"), "intermediate_size", "original_intermediate_size"),
)


@dataclass
class Tracing:
    """One rank's part of a model: views of live memory, and the parameters left unexplained."""

    pieces: list[Piece] = field(default_factory=list)
    opaque: Tensors = field(default_factory=dict)


def is_traced(model: nn.Module) -> bool:
    return type(model).__name__ in _TRACED


def piece(name: str, held: Tensor, dim: int = 0, start: int = 0, size: int | None = None) -> Piece:
    shape = list(held.shape)
    if size is not None:
        shape[dim] = size
    shard = Shard(
        name=name,
        full_shape=tuple(shape),
        dtype=dtype_name(held.dtype),
        dim=dim,
        start=start,
        stop=start + held.shape[dim],
    )
    return shard, held


def _share_of(name: str, held: Tensor, dim: int, size: int, replicas: int = 1) -> Piece:
    """Of a tensor that is `size` long in `dim`, and split evenly over consecutive ranks."""
    width = held.shape[dim]
    return piece(name, held, dim, ranks.index() // replicas * width % size, size)


def _attention(name: str, module: Any, held: Tensor) -> Iterator[Piece]:
    q, k, v = held.split([module.q_proj_shard_size, *[module.kv_proj_shard_size] * 2])
    q_size = module.total_num_heads * module.head_size
    kv_size = module.total_num_kv_heads * module.head_size
    yield _share_of(name.replace("qkv_proj", "q_proj"), q, 0, q_size)
    for part, rows in (("k_proj", k), ("v_proj", v)):
        yield _share_of(
            name.replace("qkv_proj", part), rows, 0, kv_size, module.num_kv_head_replicas
        )


def _experts(name: str, module: Any, held: Tensor) -> Iterator[Piece]:
    if torch.version.hip or any(getattr(module.quant_method, flag, False) for flag in _REARRANGING):
        return
    prefix, _, kind = name.rpartition(".")
    width = module.intermediate_size_per_partition
    start, size = module.moe_tp_rank * width, module.moe_tp_size * width
    for local, weight in enumerate(held):
        expert = f"{prefix}.{module.moe_ep_rank * len(held) + local}"
        if kind == "w13_weight":
            yield piece(f"{expert}.gate_proj.weight", weight[:width], 0, start, size)
            yield piece(f"{expert}.up_proj.weight", weight[width:], 0, start, size)
        elif kind == "w2_weight":
            yield piece(f"{expert}.down_proj.weight", weight, 1, start, size)


def _trace(name: str, module: Any, held: Tensor, experts_stay: bool) -> Iterator[Piece]:
    """Yields nothing for a parameter that is no plain slice of the checkpoint."""
    method = getattr(module, "quant_method", None)
    if method is not None and not type(method).__name__.startswith("Unquantized"):
        return
    if getattr(module, "use_intel_amx_backend", False):  # packed
        return
    if isinstance(module, linear.QKVParallelLinear):
        yield from _attention(name, module, held)
    elif isinstance(module, linear.MergedColumnParallelLinear) and "gate_up_proj" in name:
        for part, half in zip(("gate_proj", "up_proj"), held.chunk(2), strict=True):
            yield _share_of(name.replace("gate_up_proj", part), half, 0, module.output_size // 2)
    elif isinstance(module, linear.RowParallelLinear):
        yield _share_of(name, held, 1, module.input_size) if held.ndim == 2 else piece(name, held)
    elif isinstance(module, VocabParallelEmbedding):
        rows = module.shard_indices
        real = held[: rows.org_vocab_end_index - rows.org_vocab_start_index]
        yield piece(name, real, 0, rows.org_vocab_start_index, module.org_vocab_size)
    elif isinstance(module, RMSNorm | nn.Linear | linear.ReplicatedLinear):
        yield piece(name, held)
    elif type(module).__name__ == "FusedMoE" and experts_stay:
        yield from _experts(name, module, held)


def checkpoint_names(model: Any, opaque: dict[str, str]) -> dict[str, str]:
    """Checkpoint tensors that opaque parameters are surely made of, each with their dtype."""
    names: dict[str, str] = {}
    for name, dtype in opaque.items() if is_traced(model) else ():
        owner, _, kind = name.rpartition(".")
        if experts := re.fullmatch(r"(w13|w2)_(.*)", kind):
            parts, kind = _FUSED[experts[1]], experts[2]
            owners = [
                f"{owner}.{e}.{part}" for e in range(model.config.num_experts) for part in parts
            ]
        else:
            prefix, dot, layer = owner.rpartition(".")
            owners = [prefix + dot + part for part in _FUSED.get(layer, (layer,))]
        if kind in ("weight", "weight_scale_inv"):  # others can be derived after loading
            names |= {f"{owner}.{kind}": dtype for owner in owners}
    return names


def _unpadded(shard: Shard, held: Tensor, config: Any) -> Piece:
    for parts, padded, original in _PADDED:
        if any(part in shard.name for part in parts):
            is_output_bias = shard.name.endswith(("o_proj.bias", "down_proj.bias"))
            if is_output_bias or not hasattr(config, original):
                break
            size = (
                shard.full_shape[shard.dim] * getattr(config, original) // getattr(config, padded)
            )
            start, stop = min(shard.start, size), min(shard.stop, size)
            return piece(
                shard.name, held.narrow(shard.dim, 0, stop - start), shard.dim, start, size
            )
    return shard, held


def trace(model: Any, names: dict[str, str], experts_stay: bool) -> Tracing:
    """`names` maps parameters to their names in a checkpoint."""
    tracing = Tracing()
    for name, checkpoint_name in names.items():
        module, held = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name).data
        traced = _trace(checkpoint_name, module, held, experts_stay) if is_traced(model) else ()
        if pieces := list(traced):
            tracing.pieces += [_unpadded(*found, model.config) for found in pieces]
        else:
            tracing.opaque[checkpoint_name] = held
    return tracing
