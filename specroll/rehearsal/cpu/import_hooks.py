"""Runs patches just before or after a module is imported."""

from collections.abc import Callable, Mapping
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

Before = dict[str, Callable[[], None]]
After = dict[str, Callable[[Any], None]]
"""Patches by module name. Each gets the module that has just been imported."""


def in_slime_and_miles(module: str, patch: Callable[[Any], None]) -> After:
    return {f"slime.{module}": patch, f"miles.{module}": patch}


class PatchingFinder(MetaPathFinder):
    """Finds modules as Python does, and wraps the execution of those that have a patch."""

    def __init__(self, before: Before, after: After) -> None:
        self._before: Mapping[str, Callable[[], None]] = before
        self._after: Mapping[str, Callable[[Any], None]] = after
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        before, after = self._before.get(name), self._after.get(name)
        if name in self._finding or not (before or after):
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.remove(name)
        loader: Any = spec and spec.loader
        if loader is None:
            return None
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            if before:
                before()
            execute(module)
            if after:
                after(module)

        loader.exec_module = exec_module
        return spec
