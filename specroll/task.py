"""Loads the prompts, tools and reward that a config names."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout import Prompt
from rollout.tools import make_tools
from specroll.config import Config
from specroll.errors import ConfigError
from specroll.user_code import import_file, load_function


def load_tools(file: Path) -> list[Callable[..., Any]]:
    """Returns the file's `TOOLS` list, or else its public functions other than `reward`."""
    try:
        module = import_file(str(file.resolve()))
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
    return getattr(import_file(str(file.resolve())), "reward", None)


@dataclass(frozen=True)
class Task:
    """The prompts, tools and reward of a run.

    Attributes:
        prompts: The prompts that `data.prompts` names.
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
