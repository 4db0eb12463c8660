"""Speculative RL rollouts on SGLang, with an EAGLE3 draft that is verified in every engine."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from draft import DraftError as DraftError
    from rollout import Environment as Environment
    from rollout import Prompt as Prompt
    from rollout import RolloutError as RolloutError
    from rollout import TaskError as TaskError
    from rollout import Trajectory as Trajectory
    from rollout import read_prompts as read_prompts
    from sglang_bridge.errors import EngineError as EngineError
    from specroll.config.settings import Config as Config
    from specroll.config.settings import load_config as load_config
    from specroll.errors import ConfigError as ConfigError
    from specroll.errors import HealthError as HealthError
    from specroll.session import Session as Session
    from specroll.trainer.batch import Batch as Batch
    from specroll.trainer.part import Part as Part

# The module of each public name. It is imported on first use, since torch alone takes seconds.
_MODULES = {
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
    "Session": "specroll.session",
    "TaskError": "rollout",
    "Trajectory": "rollout",
    "load_config": "specroll.config.settings",
    "read_prompts": "rollout",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'specroll' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def _refuse_shadowed_packages() -> None:
    """Raises if a user's module, such as `rollout.py`, hides one of specroll's packages."""
    root = Path(__file__).resolve().parents[1]
    for name in ("rollout", "weight_sync", "draft", "sglang_bridge", "specroll_core"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != root / name:
            raise ImportError(
                f"{spec.origin} hides specroll's own `{name}` package. Rename it, or move it out "
                "of the import path."
            )


_refuse_shadowed_packages()
