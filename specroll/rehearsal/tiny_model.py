"""Builds a tiny random model with a real model's tokenizer, and a draft for it.

Wholly random weights would sample uniformly: no draft token would be accepted, and no tool call
would end. So the first dimension of the embedding sets how often each token is sampled.
"""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from draft import VocabMap
from draft.base import TrainedKind
from specroll.hub import TOKENIZER_FILES
from specroll_core.target_folder import TargetFolder
from specroll_core.weight_files import read_config
from weight_sync.sources.fp8 import quantise

FAMILIES = {
    "llama": "llama",
    "mimo": "qwen2",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3_moe",
}
"""The model types that can be rehearsed, each with the type in transformers that builds it."""
SIZES = {
    "num_hidden_layers": 8,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
MOE_SIZES = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
STAND_IN = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "tie_word_embeddings": False,
}
"""The config of the model that stands in for one of another family."""
DRAFT_VOCAB_SIZE = 512
MODEL_FILES = (*TOKENIZER_FILES, "*.py")
_DROPPED = ("quantization_config", "layer_types", "max_window_layers", "num_local_experts")
_KEPT_BY_STAND_IN = ("vocab_size", "bos_token_id", "eos_token_id", "max_position_embeddings")
# A digit fits any tool argument. The others end a string, a list, a call or the reasoning.
_SHARES = {"1": 0.72, '"': 0.08, "}": 0.06, "]": 0.03, "2": 0.03, "</think>": 0.03}
_STOP_SHARE, _OTHERS_SHARE = 0.04, 0.002
_NOISE = 0.03
_FP8_BLOCK = (32, 32)


def tiny_config(real: TargetFolder) -> dict[str, Any]:
    """Returns the config of the real model's family in a tiny size, or else of the stand-in."""
    config = real.config
    if config.get("model_type") not in FAMILIES:
        config = {key: config[key] for key in _KEPT_BY_STAND_IN if key in config} | STAND_IN
    is_moe = config["model_type"] == "qwen3_moe"
    kept = {key: value for key, value in config.items() if key not in _DROPPED}
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), real.dtype or "float32")
    return kept | SIZES | (MOE_SIZES if is_moe else {}) | dtypes


def _token_shares(folder: Path, config: dict[str, Any]) -> dict[int, float]:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)  # as slime does
    spellings = {text: tokenizer.encode(text, add_special_tokens=False) for text in _SHARES}
    shares = {ids[-1]: _SHARES[text] for text, ids in spellings.items() if len(ids) <= 2}
    stops = torch.tensor(config.get("eos_token_id") or tokenizer.eos_token_id).flatten().tolist()
    stop = tokenizer.eos_token_id if tokenizer.eos_token_id in stops else stops[0]
    return shares | {stop: _STOP_SHARE}


def _token_matrix(shares: dict[int, float], vocab_size: int) -> torch.Tensor:
    """Returns an embedding that, also as the head, samples tokens about as often as `shares` say.

    Every row points mostly along the first dimension, so the final norm makes each hidden state
    nearly the same vector, of length `scale`.
    """
    matrix = _NOISE * torch.randn(vocab_size, SIZES["hidden_size"])
    matrix[:, 0], scale = 1, math.sqrt(SIZES["hidden_size"])
    for token, share in shares.items():
        matrix[token, 0] += math.log(share * vocab_size / _OTHERS_SHARE) / scale
    return matrix.bfloat16()


def _mimo_mtp_layer(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns MiMo's MTP layer, which transformers cannot build. It passes hidden states on."""
    size, first = SIZES["hidden_size"], "model.layers.0."
    layer = {n.removeprefix(first): t.clone() for n, t in tensors.items() if n.startswith(first)}
    for norm in ("token", "hidden", "final"):
        layer[f"{norm}_layernorm.weight"] = torch.ones(size).bfloat16()
    layer["input_proj.weight"] = torch.eye(size, 2 * size).bfloat16()
    return {f"model.mtp_layers.0.{name}": tensor for name, tensor in layer.items()}


def write_model(real: Path, config: dict[str, Any], folder: Path) -> None:
    """Writes the tiny model of `config`, with the tokenizer and chat template in `real`."""
    torch.manual_seed(0)
    fields = {k: v for k, v in config.items() if k not in ("model_type", "auto_map", "torch_dtype")}
    model = AutoModelForCausalLM.from_config(  # in the trainer's dtype, so a push rounds nothing
        AutoConfig.for_model(FAMILIES[config["model_type"]], **fields | {"dtype": "bfloat16"})
    )
    model.save_pretrained(folder)  # which gives the tensors their names in a checkpoint
    for file in (file for pattern in MODEL_FILES for file in real.glob(pattern)):
        if not file.name.endswith(".index.json") and "quant" not in file.name:
            shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    tensors = load_file(folder / "model.safetensors")
    shares = _token_shares(folder, config)
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name] = _token_matrix(shares, config["vocab_size"])
    if config["model_type"] == "mimo":
        tensors |= _mimo_mtp_layer(tensors)
    save_file(
        {n: t.clone() for n, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def write_quantised(model: Path, folder: Path) -> None:
    """Writes a copy of the tiny model, with its projections in block FP8."""
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    for name in [n for n in tensors if n.endswith("_proj.weight") and "input_proj" not in n]:
        tensors[name], tensors[f"{name}_scale_inv"] = quantise(tensors[name], _FP8_BLOCK)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": _FP8_BLOCK}
    config = read_config(model) | {"quantization_config": fp8}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_draft(kind: TrainedKind, model: Path, folder: Path, dtype: str | None) -> None:
    """Writes a draft that passes the tiny model's hidden state on, and so mostly guesses right."""
    target = TargetFolder(model)
    config = kind.shape.for_target(target.config, DRAFT_VOCAB_SIZE)
    if dtype:
        config = config.model_copy(update={"dtype": dtype})
    vocab = VocabMap.most_frequent(target.head[:, 0], config.draft_vocab_size)
    draft = kind.draft.untrained(config, vocab, target.head)
    weights = {n: t / 10 if n.endswith("proj.weight") else t for n, t in draft.weights.items()}
    if "fc.weight" in weights:
        weights["fc.weight"] = torch.eye(*weights["fc.weight"].shape)
    replace(draft, weights=weights).save(folder)
