"""Says what a model gets from specroll and SGLang: drafts, a call format and verification."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from draft import DraftError
from draft.base import DraftKind, TrainedKind
from draft.kinds import KINDS
from rollout import TaskError
from rollout.chat.chat_template import ChatTemplate
from rollout.chat.model_files import has_own_tokenizer
from rollout.chat.syntax import call_syntax, tool_listing
from specroll.errors import ConfigError
from specroll_core.sglang_models import is_native
from specroll_core.target_folder import TargetFolder
from specroll_core.weight_files import read_config


def other_kinds(target: TargetFolder) -> str:
    """Returns the advice for a model that cannot have the draft that was asked for."""
    names = [kind.name for kind in KINDS.values() if not kind.obstacle(target)]
    return f"Set draft.kind to {' or '.join(names)}."


def require_kind(name: str, model: Path) -> None:
    """Raises `ConfigError` if an engine for `model` would die of this kind of draft."""
    target = TargetFolder(model)
    if obstacle := KINDS[name].obstacle(target):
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
    quantisation = target.config.get("quantization_config")
    if not quantisation or target.is_block_fp8:
        return None
    return f"its {quantisation.get('quant_method')} tensors, which SGLang repacks after loading"


def _support(kind: DraftKind, target: TargetFolder) -> str:
    if obstacle := kind.obstacle(target):
        return f"no, because {obstacle}."
    if not isinstance(kind, TrainedKind):
        return "yes."
    try:
        kind.shape.for_target(target.config, 1)
    except DraftError as error:
        return f"only a published one. {error}"
    return "yes. Give one as draft.path, or a run distils one."


def _turns(folder: Path) -> Iterator[str]:
    """Yields how the model marks reasoning and calls tools."""
    try:
        chat = ChatTemplate(folder)
        yield f"Reasoning: between {chat.markers.start} and {chat.markers.end}, if it has any."
        syntax = call_syntax(chat, "auto")
        found = f"the {syntax.name} format, {syntax.evidence}."
        if listing := tool_listing(chat, syntax).advice:
            found += f" {listing}"
        chat.require_tool_results()
    except TaskError as error:
        found = f"none. {error}"
    except Exception as error:  # each tokenizer class has errors of its own
        found = f"unknown ({error!r:.100})."
    yield f"Tool calls: {found}"


def describe(folder: Path) -> Iterator[str]:
    """Yields the lines of `specroll check --model`."""
    target = TargetFolder(folder)
    how = "own code" if is_native(target.architecture) else "transformers backend, if at all"
    yield f"Model: {target.architecture}, served by SGLang's {how}."
    for kind in KINDS.values():
        yield f"{kind.title} (draft.kind: {kind.name}): {_support(kind, target)}"
    yield from _turns(folder)
    if has_own_tokenizer(str(folder)):
        yield (
            "Tokenizer: specroll reads it without running its code. SGLang runs that code, so add "
            "--trust-remote-code to engine.flags if you trust it."
        )
    part = unproved_part(target)
    verified = f"all but {part}" if part else "every tensor"
    if target.is_block_fp8:
        verified += ", after quantising the policy to block FP8"
    yield (
        f"Verification: {verified}. A sync names any tensor that this engine's loader or kernels "
        "transform."
    )
