"""Infers a draft's sizes from its tensors. The config only breaks ties and fills gaps."""

import re
from collections import Counter
from typing import Any

from torch import Tensor

from draft.eagle3.formats.findings import Findings
from specroll_core.model_config import HEAD

_ATTENTION, _MLP = "midlayer.self_attn", "midlayer.mlp"
# The tensors, with a dimension of each, from which each size can be read.
_SIZE_SOURCES = {
    "hidden_size": [
        ("norm.weight", 0),
        ("fc.weight", 0),
        ("midlayer.hidden_norm.weight", 0),
        (f"{_ATTENTION}.o_proj.weight", 0),
        (f"{_MLP}.down_proj.weight", 0),
    ],
    "intermediate_size": [
        (f"{_MLP}.gate_proj.weight", 0),
        (f"{_MLP}.up_proj.weight", 0),
        (f"{_MLP}.down_proj.weight", 1),
    ],
    "query_rows": [(f"{_ATTENTION}.q_proj.weight", 0), (f"{_ATTENTION}.o_proj.weight", 1)],
    "key_rows": [(f"{_ATTENTION}.k_proj.weight", 0), (f"{_ATTENTION}.v_proj.weight", 0)],
    "draft_vocab_size": [(HEAD, 0), ("d2t", 0)],
    "aux_width": [("fc.weight", 1)],
}
_FLAG_TENSORS = {
    "bias": "fc.bias",
    "norm_before_fc": "input_norm.weight",
    "fc_norm": "fc_norm.0.weight",
}


def _most_common_size(size: str, tensors: dict[str, Tensor], claimed: Any) -> Any:
    """Returns the value of `size` in most tensors. `claimed` wins ties and is the default."""
    seen = [
        tensors[n].shape[dim]
        for n, dim in _SIZE_SOURCES[size]
        if n in tensors and tensors[n].ndim > dim
    ]
    votes = Counter(seen)
    return max(votes, key=lambda value: (votes[value], value == claimed), default=claimed)


def _heads(tensors: dict[str, Tensor], claims: dict[str, Any]) -> dict[str, Any]:
    """Returns head counts and a head size that fit the tensors, or nothing if none do.

    Tensors show only heads x head size, so one of the config's numbers has to be trusted.
    """
    heads, kv_heads, size = (
        claims[k] for k in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    queries = _most_common_size("query_rows", tensors, heads * size)
    keys = _most_common_size("key_rows", tensors, kv_heads * size)
    counts_fit = queries % heads == 0 and queries * kv_heads == keys * heads
    for candidate in (queries // heads if counts_fit else size, queries // heads):
        divides_both = candidate and queries % candidate == keys % candidate == 0
        if divides_both and keys and queries % keys == 0:
            return {
                "num_attention_heads": queries // candidate,
                "num_key_value_heads": keys // candidate,
                "head_dim": candidate,
            }
    return {}


def _with_defaults(declared: dict[str, Any]) -> dict[str, Any]:
    """Returns the declared values, with SGLang's defaults for those that are missing or null."""
    for key in ("hidden_size", "num_attention_heads"):
        if type(declared.get(key)) is not int or declared[key] < 1:
            raise ValueError(f"config.json has no usable value for {key}")
    width, heads = declared["hidden_size"], declared["num_attention_heads"]
    defaults = {
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "target_hidden_size": width,
        "num_hidden_layers": 32,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
        **dict.fromkeys([*_FLAG_TENSORS, "norm_output"], False),
    }
    return defaults | {key: value for key, value in declared.items() if value is not None}


def measured(
    tensors: dict[str, Tensor], declared: dict[str, Any], findings: Findings
) -> dict[str, Any]:
    """Returns the config's fields with the sizes that the tensors have.

    Each size that the config declares differently adds a repairable finding.
    """
    claims = _with_defaults(declared)
    sizes = {
        key: _most_common_size(key, tensors, claims.get(key))
        for key in ("hidden_size", "intermediate_size")
    }
    sizes |= _heads(tensors, claims)
    sizes |= {flag: True for flag, name in _FLAG_TENSORS.items() if name in tensors}
    sizes["bias"] = "fc.bias" in tensors
    later = {int(found[1]) for name in tensors if (found := re.match(r"layers\.(\d{1,2})\.", name))}
    sizes["num_hidden_layers"] = 1 + len(later)
    aux_count = len(claims.get("aux_layers") or range(3))
    aux_width = _most_common_size("aux_width", tensors, None)
    if aux_width and aux_width % aux_count == 0:
        sizes["target_hidden_size"] = aux_width // aux_count
    if "num_aux_hidden_states" in claims:
        sizes["num_aux_hidden_states"] = aux_count
    if HEAD in tensors or "d2t" in tensors:
        sizes["draft_vocab_size"] = _most_common_size(
            "draft_vocab_size", tensors, claims.get("draft_vocab_size")
        )
    if "target_hidden_size" not in declared:  # it then defaults to hidden_size
        claims["target_hidden_size"] = sizes["hidden_size"]
    if declared.get("target_hidden_size", 0) is None:
        claims["target_hidden_size"] = None  # SGLang fails on an explicit null
        sizes.setdefault("target_hidden_size", sizes["hidden_size"])
    is_full = "d2t" not in tensors and sizes.get("draft_vocab_size") == claims.get("vocab_size")
    if is_full and declared.get("draft_vocab_size", 0) is None:
        claims["draft_vocab_size"] = claims.get("vocab_size")
        findings.note(
            "draft_vocab_size is null, so SGLang uses the target's head in place of the draft's",
            "If the draft's head was trained, run `specroll draft convert`, which keeps it.",
        )
    for key, size in sizes.items():
        if size != claims.get(key):
            findings.repairable(
                f"config.json has {key} {claims.get(key)}, but the tensors have {size}"
            )
    return claims | sizes
