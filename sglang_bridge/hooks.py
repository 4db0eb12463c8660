"""Registers hooks in SGLang's hook registry, which no other module touches.

It runs inside an engine.
"""

from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

Hook = Callable[..., Any]
MANAGER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

_registered: set[str] = set()


def wrap(hooks: Mapping[str, Hook], *, required: bool = True) -> None:
    """Registers hooks, so that a call of `sglang.srt.<target>` becomes `hook(original, ...)`."""
    for target, hook in hooks.items():
        path = f"sglang.srt.{target}"
        HookRegistry.register(path, hook, HookType.AROUND)
        if required:
            _registered.add(path)


def unapplied(hooks: Mapping[str, Hook]) -> list[str]:
    """Returns those of these hooks that SGLang could not apply."""
    return [target for target in hooks if f"sglang.srt.{target}" not in HookRegistry._patched]


def failed() -> list[str]:
    """Returns the required hooks that SGLang could not apply.

    SGLang only logs such failures, so clients must ask for them.
    """
    return sorted(_registered - HookRegistry._patched)


def live() -> list[str]:
    """Returns the required hooks that SGLang has applied."""
    return sorted(_registered & HookRegistry._patched)
