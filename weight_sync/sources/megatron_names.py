"""Converts whole megatron-core parameters to Hugging Face tensors.

It knows Llama, Qwen2, Qwen3, their MoE forms, GLM-4.5, DeepSeek-V3 and MiMo.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from weight_sync.sources.base import Named
from weight_sync.sources.hf_names import EMBEDDING, HEAD

# With any of these, the same names hold numbers that mean something else.
UNSUPPORTED = ("layernorm_zero_centered_gamma", "rotary_interleaved", "attention_output_gate")
VOCABULARY = {"embedding.word_embeddings.weight": EMBEDDING, "output_layer.weight": HEAD}

# `{}` stands for each of the tensors that one parameter holds.
_MLP = {"linear_fc1.weight": "{}_proj.weight", "linear_fc2.weight": "down_proj.weight"}
_IN_LAYER = {
    "input_layernorm.weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    # Transformer Engine fuses those two norms into the linear layers that follow them.
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.linear_qkv.weight": "self_attn.{}_proj.weight",
    "self_attention.linear_qkv.bias": "self_attn.{}_proj.bias",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
    **{f"mlp.{ours}": f"mlp.{theirs}" for ours, theirs in _MLP.items()},
}
_LATENT_ATTENTION = {
    "self_attention.linear_q_proj.weight": "self_attn.q_proj.weight",
    "self_attention.linear_q_down_proj.weight": "self_attn.q_a_proj.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_a_layernorm.weight",
    "self_attention.linear_q_up_proj.layer_norm_weight": "self_attn.q_a_layernorm.weight",
    "self_attention.linear_q_up_proj.weight": "self_attn.q_b_proj.weight",
    "self_attention.linear_kv_down_proj.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "self_attention.kv_layernorm.weight": "self_attn.kv_a_layernorm.weight",
    "self_attention.linear_kv_up_proj.layer_norm_weight": "self_attn.kv_a_layernorm.weight",
    "self_attention.linear_kv_up_proj.weight": "self_attn.kv_b_proj.weight",
}
_IN_MTP = {
    "enorm.weight": "enorm.weight",
    "hnorm.weight": "hnorm.weight",
    "eh_proj.weight": "eh_proj.weight",
    "final_layernorm.weight": "shared_head.norm.weight",
}
_IN_MIMO_MTP = {
    "enorm.weight": "token_layernorm.weight",
    "hnorm.weight": "hidden_layernorm.weight",
    "eh_proj.weight": "input_proj.weight",
    "final_layernorm.weight": "final_layernorm.weight",
}
_LAYER = re.compile(r"(decoder|mtp)\.layers\.(\d+)\.(?:transformer_layer\.|mtp_model_layer\.)?(.+)")
_EXPERT = re.compile(r"mlp\.experts\.(linear_fc[12]\.weight)(\d+)")


@dataclass(frozen=True)
class BuiltInConverter:
    """The converter for a model with Megatron's `config`, which engines serve as `architecture`."""

    config: Any
    architecture: str = ""

    def _in_layer(self, name: str) -> str | None:
        if expert := _EXPERT.fullmatch(name):
            return f"mlp.experts.{expert[2]}.{_MLP[expert[1]]}"
        if shared := _MLP.get(name.removeprefix("mlp.shared_experts.")):
            is_qwen = self.config.moe_shared_expert_gate
            return f"mlp.{'shared_expert' if is_qwen else 'shared_experts'}.{shared}"
        latent = _LATENT_ATTENTION if self.config.multi_latent_attention else {}
        return latent.get(name) or _IN_LAYER.get(name)

    def name_of(self, name: str) -> str | None:
        """Returns a parameter's Hugging Face name, or None if it is unknown."""
        if not (found := _LAYER.fullmatch(name)):
            return (VOCABULARY | {"decoder.final_layernorm.weight": "model.norm.weight"}).get(name)
        stack, number, rest = found[1], int(found[2]), found[3]
        if stack == "decoder":
            layer, own = f"layers.{number}", {}
        elif self.architecture.startswith("MiMo"):
            layer, own = f"mtp_layers.{number}", _IN_MIMO_MTP
        else:
            layer, own = f"layers.{self.config.num_layers + number}", _IN_MTP
        inner = own.get(rest) or self._in_layer(rest)
        return inner and f"model.{layer}.{inner}"

    def __call__(self, name: str, tensor: Tensor) -> list[Named] | None:
        if (pattern := self.name_of(name)) is None:
            return None
        if pattern.endswith("input_proj.weight"):  # MiMo reads the hidden state before the token
            return [(pattern, torch.cat(tensor.chunk(2, 1)[::-1], 1))]
        if "{}" not in pattern:
            return [(pattern, tensor)]
        if "linear_qkv" not in name:
            return list(zip(map(pattern.format, ("gate", "up")), tensor.chunk(2), strict=True))
        groups = self.config.num_query_groups
        queries = self.config.num_attention_heads // groups
        # Group by group: its query heads, its key head, its value head.
        heads = tensor.unflatten(0, (groups, queries + 2, -1)).split([queries, 1, 1], dim=1)
        return [
            (pattern.format(p), rows.flatten(0, 2)) for p, rows in zip("qkv", heads, strict=True)
        ]
