"""Says what a model gets from specroll and SGLang: drafts, a call format and verification."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from draft import DraftError
from draft.eagle3.config import DraftConfig
from rollout import TaskError
from rollout.chat.chat_template import ChatTemplate
from rollout.chat.syntax import call_syntax
from sglang_bridge import model_support
from specroll.errors import ConfigError
from specroll_core.target_folder import TargetFolder
from specroll_core.weight_files import read_config


def obstacle_to(kind: str, target: TargetFolder) -> str | None:
    """Returns why engines cannot speculate for `target` with this `draft.kind`, if they cannot."""
    if kind == "eagle3" and model_support.lacks_eagle3(target.architecture):
        return f"SGLang has no EAGLE3 for {target.architecture}"
    if kind == "mtp" and not target.has_mtp:
        return "the model's checkpoint has no MTP layers"
    return None


def other_kinds(target: TargetFolder) -> str:
    """Returns the advice for a model that cannot have the draft that was asked for."""
    kinds = [kind for kind in ("eagle3", "mtp", "none") if not obstacle_to(kind, target)]
    return f"Set draft.kind to {' or '.join(kinds)}."


def require_kind(kind: str, model: Path) -> None:
    """Raises `ConfigError` if an engine for `model` would die of this kind of draft."""
    if obstacle := obstacle_to(kind, target := TargetFolder(model)):
        raise ConfigError(f"No engine can start with this draft: {obstacle}. {other_kinds(target)}")


def refuse_own_code(draft: Path) -> None:
    """Refuses a draft whose code slime's engines would run, since they trust every folder."""
    if read_config(draft).get("auto_map"):
        raise ConfigError(
            f"slime's engines would run the code that `auto_map` names in {draft}/config.json. "
            "`specroll draft convert` writes a copy without it. If you trust it, give the draft "
            "to slime as --sglang-speculative-draft-model-path."
        )


def obstacle_to_loading(config: dict[str, Any]) -> str | None:
    """Returns why an engine could not load this `config.json`, which it leaves to transformers."""
    from transformers import CONFIG_MAPPING

    if (family := str(config.get("model_type"))) not in CONFIG_MAPPING:
        return None  # SGLang, or the checkpoint itself, may bring the class
    try:
        CONFIG_MAPPING[family].from_dict(deepcopy(config))
    except Exception as error:  # its validators have errors of their own
        return " ".join(str(error.__cause__ or error).split()).rstrip(".")
    return None


def served_dtype(target: TargetFolder) -> str:
    """Returns the dtype that SGLang chooses for a model by itself."""
    if target.dtype in ("bfloat16", "float16"):
        return str(target.dtype)
    return "bfloat16" if str(target.config.get("model_type")).startswith("gemma") else "float16"


def unproved_part(target: TargetFolder) -> str | None:
    """Returns what of a model cannot be compared with a trainer's, as far as its config shows."""
    quantisation = target.config.get("quantization_config") or {}
    method = quantisation.get("quant_method")
    if not quantisation or (method == "fp8" and quantisation.get("weight_block_size")):
        return None
    return f"its {method} tensors, which SGLang repacks after loading"


def _eagle3(target: TargetFolder) -> str:
    if obstacle := obstacle_to("eagle3", target):
        return f"no, because {obstacle}."
    try:
        DraftConfig.for_target(target.config, 1)
    except DraftError as error:
        return f"only a published one. {error}"
    return "yes. Give one as draft.path, or a run distils one."


def _call_format(folder: Path) -> str:
    try:
        syntax = call_syntax(ChatTemplate(folder), "auto")
    except Exception as error:  # each tokenizer class has errors of its own
        return f"none. {error}" if isinstance(error, TaskError) else f"unknown ({error!r:.100})."
    return f"the {syntax.name} format, {syntax.evidence}."


def describe(folder: Path) -> Iterator[str]:
    """Yields the lines of `specroll check --model`."""
    target = TargetFolder(folder)
    is_native = model_support.is_native(target.architecture)
    how = "SGLang's own code" if is_native else "SGLang's transformers backend, if at all"
    yield f"Model: {target.architecture}, served by {how}."
    yield f"EAGLE3 draft (draft.kind: eagle3): {_eagle3(target)}"
    mtp = obstacle_to("mtp", target)
    yield f"MTP draft (draft.kind: mtp): {f'no, because {mtp}' if mtp else 'yes'}."
    yield "No draft (draft.kind: none): yes."
    yield f"Tool calls: {_call_format(folder)}"
    part = unproved_part(target)
    is_fp8 = not part and target.config.get("quantization_config")
    yield (
        f"Verification: {f'all but {part}' if part else 'every tensor'}"
        f"{', after quantising the policy to block FP8' if is_fp8 else ''}. A sync names any "
        "tensor that this engine's loader or kernels transform."
    )
