"""The one place that touches SGLang's hook registry. Runs inside an engine."""

from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

Hook = Callable[..., Any]
MANAGER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

_registered: set[str] = set()


def wrap(hooks: Mapping[str, Hook]) -> None:
    """Have each `sglang.srt.<target>` called as `hook(original, *args, **kwargs)`."""
    for target, hook in hooks.items():
        path = f"sglang.srt.{target}"
        HookRegistry.register(path, hook, HookType.AROUND)
        _registered.add(path)


def failed() -> list[str]:
    """Our hooks that SGLang could not apply. It only logs those, so clients must ask."""
    return sorted(_registered - HookRegistry._patched)


def live() -> list[str]:
    return sorted(_registered & HookRegistry._patched)
