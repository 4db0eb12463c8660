"""Speculative RL rollouts on SGLang, with an EAGLE3 draft that is proved to be live."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from draft import DraftError as DraftError
    from rollout import Prompt as Prompt
    from rollout import RolloutError as RolloutError
    from rollout import TaskError as TaskError
    from rollout import Trajectory as Trajectory
    from rollout import read_prompts as read_prompts
    from sglang_bridge.errors import EngineError as EngineError
    from specroll.config import Config as Config
    from specroll.config import load_config as load_config
    from specroll.errors import ConfigError as ConfigError
    from specroll.errors import HealthError as HealthError
    from specroll.session import Session as Session
    from specroll.trainer.batch import Batch as Batch
    from specroll.trainer.batch import Part as Part

# Imported on first use, since torch alone takes seconds.
_HOMES = {
    "Batch": "specroll.trainer.batch",
    "Config": "specroll.config",
    "ConfigError": "specroll.errors",
    "DraftError": "draft",
    "EngineError": "sglang_bridge.errors",
    "HealthError": "specroll.errors",
    "Part": "specroll.trainer.batch",
    "Prompt": "rollout",
    "RolloutError": "rollout",
    "Session": "specroll.session",
    "TaskError": "rollout",
    "Trajectory": "rollout",
    "load_config": "specroll.config",
    "read_prompts": "rollout",
}
__all__ = list(_HOMES)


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
