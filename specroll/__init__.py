"""Speculative RL rollouts on SGLang, with an EAGLE3 draft that is proved to be live."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollout import Prompt, Trajectory, read_prompts
    from specroll.batch import Batch, Part
    from specroll.config import Config, load_config
    from specroll.session import Session

__all__ = [
    "Batch",
    "Config",
    "Part",
    "Prompt",
    "Session",
    "Trajectory",
    "load_config",
    "read_prompts",
]

# Imported on first use, since torch alone takes seconds.
_HOMES = {
    "Batch": "specroll.batch",
    "Config": "specroll.config",
    "Part": "specroll.batch",
    "Prompt": "rollout",
    "Session": "specroll.session",
    "Trajectory": "rollout",
    "load_config": "specroll.config",
    "read_prompts": "rollout",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'specroll' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def _refuse_shadowed_packages() -> None:
    home = Path(__file__).resolve().parents[1]
    for name in ("rollout", "weight_sync", "draft", "sglang_bridge"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != home / name:
            raise ImportError(
                f"{spec.origin} hides specroll's own `{name}` package. Rename it, or move it out "
                "of the import path."
            )


_refuse_shadowed_packages()
