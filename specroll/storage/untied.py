"""Gives engines a head of their own, for a policy that trains the ends of a tied model apart."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn

from specroll_core.adapters import is_adapted
from specroll_core.model_config import HEAD
from specroll_core.target_folder import TargetFolder
from specroll_core.weight_files import INDEX, read_config, weight_files, write_atomically

_HEAD_FILE = "head.safetensors"


def _may_differ_at_its_ends(policy: Any) -> bool:
    parts = policy.modules() if isinstance(policy, nn.Module) else ()
    model: Any = next((part for part in parts if hasattr(part, "get_output_embeddings")), None)
    if model is None:
        return False
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # Even adapters that PEFT ties come apart when they are cast, moved or sharded.
    return is_adapted(embedding) or is_adapted(head) or head.weight is not embedding.weight


def engine_model(model: Path, policy: Any, run: Path) -> Path:
    """Returns the folder to launch engines from: `model`, or an untied view of it in `run`."""
    target, files = TargetFolder(model), weight_files(model)
    if not (files and target.config.get("tie_word_embeddings") and _may_differ_at_its_ends(policy)):
        return model
    view = run / "untied-model"
    shutil.rmtree(view, ignore_errors=True)
    view.mkdir()
    for file in model.iterdir():
        if file.suffix != ".safetensors" and file.name not in ("config.json", INDEX):
            (view / file.name).symlink_to(file)
    config = read_config(model)
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = False
    (view / "config.json").write_text(json.dumps(config))
    places: dict[str, str] = {}
    for file in files:
        link = view / f"tied-{file.name}"  # beside a model.safetensors, the index is ignored
        link.symlink_to(file)
        with safe_open(file, "pt") as opened:
            places |= dict.fromkeys(opened.keys(), link.name)
    if HEAD not in places:
        write_atomically(view / _HEAD_FILE, {HEAD: target.head}, {"format": "pt"})
        places[HEAD] = _HEAD_FILE
    (view / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return view
