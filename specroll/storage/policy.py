"""Writes a trained policy as a whole Hugging Face checkpoint, laid out as its source is."""

import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from rollout.chat.model_files import read_tokenizer
from sglang_bridge.weights.tensors import dtype_name
from specroll_core.target_folder import TargetFolder
from specroll_core.weight_files import INDEX, Tensors, read_config
from weight_sync.sources.scaled import ScaledFolder

_SHARD_SIZE = "50GB"  # as in transformers


def _name_in(source: Collection[str], name: str, prefix: str) -> str:
    """Returns a tensor's name in `source`. transformers adds or drops `prefix` as it loads."""
    forms = (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."))
    return next((form for form in forms if form in source), name)


def _is_mtp(name: str, depth: int) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    return bool(re.search("mtp|nextn", name) or (layer and int(layer[1]) >= depth))


def _all_tensors(model: Any, weights: Tensors, source: Path) -> Tensors:
    """Returns the policy's tensors, and those of `source` that transformers does not load."""
    stored, prefix = ScaledFolder(source).tensors(), model.base_model_prefix
    first_names = {id(tensor): name for name, tensor in reversed(weights.items())}
    once = {name: t.detach() for name, t in weights.items() if first_names[id(t)] == name}
    tied = {name: torch.empty(0) for name in weights.keys() - once.keys()}
    own, copies = (
        {_name_in(stored, n, prefix): t for n, t in revert_weight_conversion(model, some).items()}
        for some in (once, tied)
    )
    rest = [name for name in stored if name not in own and name not in copies]
    if not own.keys() <= stored.keys():  # so the rest may hold old weights under other names
        depth = TargetFolder(source).depth
        rest = [name for name in rest if _is_mtp(name, depth)]
    return own | {name: stored[name][...] for name in rest}


def _write_tensors(tensors: Tensors, folder: Path) -> None:
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=_SHARD_SIZE)
    for file, names in split.filename_to_tensors.items():
        shard = {name: tensors[name].contiguous() for name in names}
        save_file(shard, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _unquantised(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    dropped = ("quantization_config", "torch_dtype")
    result = {key: value for key, value in config.items() if key not in dropped}
    if config.get("text_config"):
        result["text_config"] = _unquantised(config["text_config"], dtype)
    return result | {"dtype": dtype}


def write_policy(model: Any, weights: Tensors, source: Path, folder: Path) -> None:
    """Saves `weights`, the whole state of `model`, which was loaded from `source`.

    What only engines load, such as MTP layers or a vision tower, is copied from the source.
    `save_pretrained` would lose that, though the config goes on declaring it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _write_tensors(_all_tensors(model, weights, source), folder)
    config = _unquantised(read_config(source), dtype_name(model.dtype))
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    read_tokenizer(str(source)).save_pretrained(folder)
    code = source.glob("*.py") if "auto_map" in config else ()
    for file in [*source.glob("*processor_config.json"), *source.glob("generation_*.json"), *code]:
        shutil.copyfile(file, folder / file.name)
