"""Opens a staged push, and refuses a bad one before any byte is written."""

import os
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from draft import VocabMap
from sglang_bridge.digest import first_non_finite, misfit
from sglang_bridge.plugin import live_draft
from sglang_bridge.plugin.layout import draft_layout, target_layout
from sglang_bridge.protocol import STAGING_DIR_VARIABLE, StagedPush


def staging_dir() -> str | None:
    return os.environ.get(STAGING_DIR_VARIABLE) or None


def open_push(push: StagedPush, target: Any) -> tuple[Any, dict[str, Tensor]]:
    """The model that `push` is for, and its tensors. Raises if they must not be loaded."""
    folder = staging_dir()
    if folder is None or not Path(push.path).resolve().is_relative_to(Path(folder).resolve()):
        raise ValueError(f"{push.path} is outside this engine's {STAGING_DIR_VARIABLE}")
    if push.role == "target":
        model, layout = target, target_layout(target)
    elif draft := live_draft.current():
        model, layout = draft.model, draft_layout(draft, target)
    else:
        raise ValueError("this engine was started without an EAGLE3 draft")

    tensors = load_file(push.path)
    if problem := misfit(tensors, (s for s, _ in layout.pieces), complete=not layout.opaque):
        raise ValueError(problem)
    if name := first_non_finite(tensors):
        raise ValueError(f"{name} holds NaN or infinity")
    if "d2t" in tensors:
        VocabMap.from_d2t(tensors["d2t"], target.config.vocab_size)
    return model, tensors
