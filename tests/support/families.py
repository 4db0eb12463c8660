"""Tiny random models of many families, as transformers makes them."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import MOE, Tiny, new_model, perturb

BLOCK = 16
MTP = "model.layers.2."
_SHARED_EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_group": 1,
    "topk_group": 1,
}
_MLA = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
    "rope_parameters": {  # SGLang's CPU code wants DeepSeek's scaling
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": MOE,
    "qwen2_moe": MOE | {"shared_expert_intermediate_size": 32},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4},
    "granite": {"logits_scaling": 4.0},
    "phi3": {"pad_token_id": 0},
    "olmo2": {},
    "gemma2": {"tied": True, "hidden_act": "gelu_pytorch_tanh"},
    "glm4": {"pad_token_id": 0},
    "glm4_moe": _SHARED_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": _SHARED_EXPERTS | _MLA,
    "gpt2": {"tied": True, "num_key_value_heads": 4},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoehybrid": {  # as granite-4.0-350m, which has neither experts nor Mamba layers
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "position_embedding_type": "rope",
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
    },
    "qwen3_5_text": _LINEAR_ATTENTION,
    "qwen3_next": MOE | _LINEAR_ATTENTION | {"shared_expert_intermediate_size": 32},
}


def model_of(family, scale=0.0, **options):
    """`scale` is that of the noise in every weight, which makes another version of the model."""
    model = new_model(
        family, **{"tied": False, "num_hidden_layers": 2} | FAMILIES[family] | options
    )
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer += scale * torch.arange(len(buffer))
    return perturb(model, scale).eval()


def checkpoint(folder, model, **config):
    """Saves `model` as a tiny policy, with additions to its config.json."""
    tiny = Tiny.untrained(folder, model)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return tiny


def mtp_checkpoint(folder, family, scale=0.0):
    """A checkpoint with two layers, and a third that is its MTP layer, as GLM's and DeepSeek's."""
    model = model_of(family, scale, num_hidden_layers=3)
    tiny = checkpoint(folder, model, num_hidden_layers=2, num_nextn_predict_layers=1)
    tensors, generator = tensors_of(tiny), torch.Generator().manual_seed(0)
    shapes = {"enorm": (64,), "hnorm": (64,), "shared_head.norm": (64,), "eh_proj": (64, 128)}
    for name, shape in shapes.items():
        tensors[f"{MTP}{name}.weight"] = (0.1 + scale) * torch.randn(shape, generator=generator)
    save_file(tensors, folder / "model.safetensors")
    return tiny


def tensors_of(tiny):
    return {name: t.clone() for name, t in load_file(tiny.model / "model.safetensors").items()}


def quantise(tensors):
    """Returns a block-FP8 checkpoint's tensors, and rounds `tensors` to the same values."""
    result = dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and "_proj" in name and "eh_proj" not in name:
            blocks = weight.view(len(weight) // BLOCK, BLOCK, -1, BLOCK)
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            rounded = (blocks / scale).to(torch.float8_e4m3fn)
            result[name], result[f"{name}_scale_inv"] = rounded.view_as(weight), scale[:, 0, :, 0]
            blocks.copy_(rounded.float() * scale)
    return result


def fp8_checkpoint(folder, model):
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
    tiny = checkpoint(folder, model, quantization_config=fp8)
    save_file(quantise(tensors_of(tiny)), folder / "model.safetensors")
    return tiny
