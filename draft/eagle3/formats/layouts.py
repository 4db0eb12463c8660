"""Translates published tensor names and config keys to those of `Eagle3` and `DraftConfig`."""

import re
from typing import Any

from torch import Tensor

from draft.eagle3.config import ARCHITECTURE, AUX_KEY, default_layers
from draft.eagle3.formats.findings import Findings
from specroll_core.model_config import dtype_of, rope_of, window_in

_RENAMES = {
    r"^model\.": "",
    r"^layers\.0\.": "midlayer.",
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
}
# Derived from the config, or copies of the target's that only training reads.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|^verifier[._]")
# Options that change the forward pass, and the one value of each that SGLang computes.
_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
    "hidden_act": "silu",
}
_TRAIN_ANOTHER = "Use another draft, or make one with `specroll draft train`."


def common_names(tensors: dict[str, Tensor], findings: Findings) -> dict[str, Tensor]:
    """Returns the tensors under `Eagle3`'s names, without those that inference does not use."""
    renamed = {}
    if "model.lm_head.weight" in tensors:
        findings.repairable("Its head is named model.lm_head.weight, which SGLang would skip")
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name in renamed:
            findings.fatal(f"{name} is stored under two names", "Remove one of them.")
        if not _UNUSED.search(name):
            renamed[name] = tensor
    return renamed


def _refuse_other_networks(options: dict[str, Any], findings: Findings) -> None:
    """Adds a fatal finding for each option that SGLang or specroll does not implement."""
    for key, computed in _FIXED.items():
        if options.get(key) not in (None, computed):
            findings.fatal(
                f"It was trained with {key}: {options[key]}, which SGLang does not compute, so "
                "no renaming would be faithful",
                _TRAIN_ANOTHER,
            )
    if window_in(options) and len(set(options.get("layer_types") or ())) > 1:
        findings.fatal(
            "Only some of its layers have a sliding window, and SGLang gives one to all or none",
            _TRAIN_ANOTHER,
        )
    rope = options.get("rope_parameters") or {}
    if (options.get("partial_rotary_factor") or rope.get("partial_rotary_factor") or 1) != 1:
        findings.fatal(
            "It has partial_rotary_factor, which specroll does not support", _TRAIN_ANOTHER
        )
    if options.get("quantization_config"):
        findings.fatal("It is quantised", "Use its unquantised export.")


def _layer_ids(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | None) or any(type(item) is not int for item in value or ()):
        raise ValueError(f"{AUX_KEY} is not a list of integers")
    return tuple(value or ())


def _aux_layers(
    raw: dict[str, Any], depth: int | None, findings: Findings
) -> tuple[int, ...] | None:
    """Returns the target layers whose inputs the draft reads, or None for SGLang's default.

    The speculators library names layer inputs, while `eagle_config` names layer outputs.
    """
    if outputs := _layer_ids((raw.get("eagle_config") or {}).get(AUX_KEY)):
        if depth and outputs == default_layers(depth):
            findings.note(
                f"The aux layers {list(outputs)} are SGLang's default inputs, but eagle_config "
                "names layer outputs, so they may be off by one",
                "If accept length is low, remove the key.",
            )
        return tuple(layer + 1 for layer in outputs)
    top_level = _layer_ids(raw.get(AUX_KEY))
    if "transformer_layer_config" in raw or not top_level:
        return top_level or None
    shifted = tuple(layer + 1 for layer in top_level)
    if not depth or default_layers(depth) not in (top_level, shifted):
        findings.fatal(
            f"{AUX_KEY} is outside eagle_config, so SGLang would silently use its default aux "
            "layers, and it is unknown whether these are layer inputs or outputs",
            "Move it into eagle_config, as layer outputs.",
        )
    return None


def declared(raw: dict[str, Any], depth: int | None, findings: Findings) -> dict[str, Any]:
    """Returns the values that the config declares, under the field names of `DraftConfig`.

    `sizes.measured` then overrides those that the tensors contradict.
    """
    nested = raw.get("transformer_layer_config")
    options = (nested or {}) | raw | (raw.get("eagle_config") or {})
    if nested:
        findings.repairable("It has speculators' nested config, which SGLang cannot read")
    elif raw.get("architectures") != [ARCHITECTURE]:
        findings.repairable(
            f"Its architectures are {raw.get('architectures')}, and SGLang needs {ARCHITECTURE}"
        )
    elif not raw.get("model_type"):
        findings.repairable("config.json has no model_type")
    for key in ("norm_output", "fc_norm", "use_aux_norm", "norm_before_residual"):
        if options.get(key) and not raw.get(key):
            findings.repairable(f"{key} is not at the top of config.json, where SGLang looks")
    if options.get("norm_before_residual"):
        findings.note(
            "It has norm_before_residual, which SGLang alone would silently ignore",
            "Install specroll beside SGLang, for its plugin. specroll's own engines have that.",
        )
    if type(window := window_in(options)) is int:
        findings.note(
            f"It has a sliding window of {window}, which SGLang does not read from its config",
            f"Start SGLang with --speculative-draft-window-size {window - 1}, as specroll does.",
        )
    _refuse_other_networks(options, findings)
    theta, scaling = rope_of(options)
    return options | {
        "sliding_window": window,
        "rope_theta": theta,
        "rope_scaling": scaling,
        "fc_norm": bool(options.get("fc_norm") or options.get("use_aux_norm")),
        "dtype": dtype_of(nested or {}) or dtype_of(raw) or "float32",
        "aux_layers": _aux_layers(raw, depth, findings),
    }
