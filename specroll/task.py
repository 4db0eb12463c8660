"""Loads the prompts, tools and reward that a config names."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rollout import Prompt
from rollout.tools import make_tools
from specroll.config import Config
from specroll.errors import ConfigError


@cache
def _import_file(path: str) -> ModuleType:
    spec = spec_from_file_location(f"specroll_task_{Path(path).stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(path)
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_tools(file: Path) -> list[Callable[..., Any]]:
    """Returns the file's `TOOLS` list, or else its public functions other than `reward`."""
    try:
        module = _import_file(str(file.resolve()))
    except Exception as error:  # importing runs the user's code
        raise ConfigError(f"Cannot load the tools in {file}: {error!r}.") from error
    public_functions = [
        function
        for name, function in vars(module).items()
        if inspect.isfunction(function)
        and function.__module__ == module.__name__
        and not name.startswith("_")
        and name != "reward"
    ]
    if not (tools := list(getattr(module, "TOOLS", public_functions))):
        raise ConfigError(f"{file} has no tools. Define a typed function with a docstring in it.")
    return tools


def reward_in(file: Path) -> Callable[..., float] | None:
    """Returns the file's function named `reward`, or None if it has none."""
    return getattr(_import_file(str(file.resolve())), "reward", None)


def load_function(reference: str) -> Callable[..., Any]:
    """Imports the function that `file.py:function` or `module:function` names."""
    source, _, name = reference.rpartition(":")
    try:
        module = _import_file(source) if source.endswith(".py") else import_module(source)
        function: Callable[..., Any] = getattr(module, name)
    except Exception as error:  # importing runs the user's code
        raise ConfigError(
            f"Cannot load {reference}: {error!r}. Write file.py:function or module:function."
        ) from error
    if not callable(function):
        raise ConfigError(f"{reference} is not a function.")
    return function


@dataclass(frozen=True)
class Task:
    """The prompts, tools and reward of a run.

    Attributes:
        prompts: The prompts in the file `data.prompts`.
        tools: The functions that the model may call.
        reward: The function that scores a finished trajectory.
    """

    prompts: list[Prompt]
    tools: list[Callable[..., Any]]
    reward: Callable[..., float]

    @classmethod
    def load(cls, config: Config) -> "Task":
        """Reads the prompts, and imports the tools and the reward.

        Args:
            config: The config whose `data` and `task` sections name them.

        Returns:
            The loaded task.

        Raises:
            ConfigError: `data.prompts` or `task.reward` is not set, or a function cannot be
                imported.
            TaskError: The prompts cannot be read, or a function cannot be used as a tool.
        """
        data, task = config.data, config.task
        if data.prompts is None or task.reward is None:
            raise ConfigError(
                "Set data.prompts to a file of prompts, and task.reward to a function."
            )
        tools = [load_function(reference) for reference in task.tools]
        make_tools(tools)  # refuses a bad tool before any model is loaded
        prompts = data.read(data.prompts)
        return cls(prompts, tools, load_function(task.reward))
