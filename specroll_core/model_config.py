"""Reads the settings that Hugging Face configs spell in several ways."""

from typing import Any

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def rope_of(raw: dict[str, Any]) -> tuple[Any, dict[str, Any] | None]:
    """Returns a config's RoPE base and scaling, from `rope_scaling` or `rope_parameters`."""
    scaling = {**(raw.get("rope_scaling") or {}), **(raw.get("rope_parameters") or {})}
    theta = scaling.pop("rope_theta", raw.get("rope_theta", 10000.0))
    legacy_kind = scaling.pop("type", "default")
    kind = scaling.get("rope_type", legacy_kind)
    return theta, None if kind == "default" else scaling | {"rope_type": kind}


def context_length(raw: dict[str, Any]) -> int:
    """Returns the context length that SGLang derives from a Hugging Face config."""
    scaling = rope_of(raw)[1] or {}
    is_scaled_already = "original_max_position_embeddings" in scaling
    factor = 1 if is_scaled_already else scaling.get("factor", 1)
    return int(raw.get("max_position_embeddings", 2048) * factor)


def dtype_of(raw: dict[str, Any]) -> Any:
    """Returns a Hugging Face config's `dtype` or `torch_dtype`, or None if it has neither."""
    return raw.get("dtype") or raw.get("torch_dtype")


def window_in(fields: dict[str, Any]) -> Any:
    """Returns the sliding window that a config turns on. Many have an unused `sliding_window`."""
    kinds = fields.get("layer_types")
    is_used = "sliding_attention" in kinds if kinds else fields.get("use_sliding_window")
    return fields.get("sliding_window") if is_used else None
