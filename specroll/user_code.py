"""Imports the files and functions that a user's settings name."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rollout.data.columns import rows_in
from rollout.data.rows import Rows, read_rows
from specroll.errors import ConfigError


@cache
def import_file(path: str) -> ModuleType:
    spec = spec_from_file_location(f"specroll_task_{Path(path).stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(path)
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_function(reference: str) -> Callable[..., Any]:
    """Imports the function that `file.py:function` or `module:function` names."""
    source, _, name = reference.rpartition(":")
    try:
        module = import_file(source) if source.endswith(".py") else import_module(source)
        function: Callable[..., Any] = getattr(module, name)
    except Exception as error:  # importing runs the user's code
        raise ConfigError(
            f"Cannot load {reference}: {error!r}. Write file.py:function or module:function."
        ) from error
    if not callable(function):
        raise ConfigError(f"{reference} is not a function.")
    return function


def optional_function(reference: str | None) -> Callable[..., Any] | None:
    """Imports the function or class that a setting names, if it names one."""
    return load_function(reference) if reference else None


def rows_named(source: str, input_key: str | None) -> Rows:
    """Returns the rows of a file, or those that `file.py:function` returns."""
    if not source.rpartition(":")[0].endswith(".py"):
        return read_rows(Path(source).expanduser())
    function = load_function(source)
    try:
        rows = rows_in(function(), input_key)
        return iter([(f"row {number}", row) for number, row in enumerate(rows, 1)])
    except Exception as error:  # it is the user's code
        raise ConfigError(f"{source} did not return a list of rows: {error!r}.") from error
