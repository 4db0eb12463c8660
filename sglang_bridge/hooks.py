"""Registers hooks in SGLang's hook registry, which no other module touches.

It runs inside an engine.
"""

from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

Hook = Callable[..., Any]
MANAGER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

_registered: set[str] = set()


def wrap(hooks: Mapping[str, Hook]) -> None:
    """Registers hooks, so that a call of `sglang.srt.<target>` becomes `hook(original, ...)`."""
    for target, hook in hooks.items():
        path = f"sglang.srt.{target}"
        HookRegistry.register(path, hook, HookType.AROUND)
        _registered.add(path)


def failed() -> list[str]:
    """Returns the specroll hooks that SGLang could not apply.

    SGLang only logs such failures, so clients must ask for them.
    """
    return sorted(_registered - HookRegistry._patched)


def live() -> list[str]:
    """Returns the specroll hooks that SGLang has applied."""
    return sorted(_registered & HookRegistry._patched)
