"""Imports the public names of `specroll` on first use, since torch alone takes seconds."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

MODULES = {
    "Batch": "specroll.trainer.batch",
    "Config": "specroll.config.settings",
    "ConfigError": "specroll.errors",
    "DraftError": "draft",
    "EngineError": "sglang_bridge.errors",
    "Environment": "rollout",
    "HealthError": "specroll.errors",
    "Part": "specroll.trainer.part",
    "Prompt": "rollout",
    "RolloutError": "rollout",
    "Session": "specroll.session.session",
    "TaskError": "rollout",
    "Trajectory": "rollout",
    "json_tool": "rollout",
    "load_config": "specroll.config.settings",
    "read_prompts": "rollout",
    "trl_reward": "rollout",
}


def public(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(f"module 'specroll' has no attribute {name!r}")
    return getattr(import_module(MODULES[name]), name)


def refuse_shadowed_packages() -> None:
    """Raises if a user's module, such as `rollout.py`, hides one of specroll's packages."""
    root = Path(__file__).resolve().parents[1]
    for name in ("rollout", "weight_sync", "draft", "sglang_bridge", "specroll_core"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != root / name:
            raise ImportError(
                f"{spec.origin} hides specroll's own `{name}` package. Rename it, or move it out "
                "of the import path."
            )
