"""Loads the prompts and the task's functions that a config names."""

import asyncio
import inspect
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rollout import Prompt, RolloutSettings, TaskError, mcp_tools
from rollout.agent_loop import AgentLoop, AgentLoopConfig
from rollout.grammar.turn import check_tool_choice
from rollout.task_checks import check_functions, check_returns, reward_functions
from rollout.tools import make_tools, tools_for_prompt
from sglang_bridge.engine_status import ServerInfo
from specroll.asyncio_utils import run_sync
from specroll.config.files import MCP_PREFIX
from specroll.config.settings import Config, evaluation_settings
from specroll.console import note, progress
from specroll.errors import ConfigError
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.user_code import import_file, load_function, optional_function
from specroll_core.target_folder import TargetFolder

_ENVIRONMENTS_CHECKED = 8


def tools_named(references: Iterable[str]) -> list[Callable[..., Any]]:
    """Returns the functions and the MCP servers' tools that a `tools` setting names."""
    tools: list[Callable[..., Any]] = []
    for reference in references:
        if reference.startswith(MCP_PREFIX):
            tools += mcp_tools(reference.removeprefix(MCP_PREFIX))
        else:
            tools.append(load_function(reference))
    return tools


def unlabelled(prompts: Sequence[Prompt]) -> str | None:
    """Returns a message about the first null label, if other prompts have one."""
    missing = [prompt for prompt in prompts if prompt.label is None]
    if not 0 < len(missing) < len(prompts):
        return None
    return (
        f"{missing[0]._origin}: the label is null, as in {len(missing)} of {len(prompts)} rows. "
        "Fill it in, since the reward would get None."
    )


def _planned_engine(config: Config, model: Path) -> ServerInfo:
    """Describes an engine as the config would start it, with any reasoning parser that it needs."""
    parser = ArgumentParser(add_help=False)
    parser.add_argument("--grammar-backend", default="xgrammar")
    parser.add_argument("--context-length", type=int)
    flags = parser.parse_known_args(config.engine.flags)[0]
    return ServerInfo(
        url="The engine",
        version=version("sglang"),
        max_req_input_len=flags.context_length or TargetFolder(model).context,
        grammar_backend=flags.grammar_backend,
        reasoning_parser="qwen3" if config.rollout.boundary == "parser" else None,
    )


@contextmanager
def _naming(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except TaskError as error:
        raise TaskError(f"{prompt._origin}: {error}") from None


def check_rollouts(
    config: Config,
    prompts: Sequence[Prompt],
    tools: Sequence[Callable[..., Any]],
    *,
    is_scored: bool,
    settings: RolloutSettings | None = None,
) -> None:
    """Applies the chat template to each prompt and compiles its grammars, as a run would.

    An environment is reset and closed for only the first few, since that may be costly. It raises
    `TaskError` for the first prompt that would fail, with its file and line.
    """
    if is_scored and (problem := unlabelled(prompts)):
        raise TaskError(problem)
    settings, registered = settings or config.rollout, make_tools(tools)
    names = (config.task.reward, config.task.environment, config.task.group_reward)
    reward, environment, group_reward, agent = map(optional_function, (*names, config.task.agent))
    check_functions(reward, environment, group_reward, agent)
    if agent:  # only running it would show its messages and tools
        prompts, tools = [], []
    for prompt in () if environment else prompts:
        with _naming(prompt):
            own = registered if prompt.tools is None else tools_for_prompt(registered, prompt.tools)
            check_tool_choice(settings, own)
    try:
        model = local_folder(config.model_name, TOKENIZER_FILES)
    except ConfigError as error:  # a dry run is also of use where the model is not
        note(f"Warning: the chat template and the grammars were not checked. {error}")
        return
    loop = AgentLoop(AgentLoopConfig(model, settings, tools, environment=environment))
    engine = _planned_engine(config, model)
    prompts = prompts[:_ENVIRONMENTS_CHECKED] if environment else prompts

    async def check_all() -> None:
        with progress("Checking prompts", len(prompts)) as advance:
            for prompt in prompts:
                with _naming(prompt):
                    await loop.check(prompt, engine)
                advance()
                await asyncio.sleep(0)  # where Ctrl-C can take effect

    run_sync(check_all())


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
    tools = list(getattr(module, "TOOLS", public_functions))
    if not tools:
        raise ConfigError(f"{file} has no tools. Define a typed function with a docstring in it.")
    return tools


def reward_in(file: Path) -> Callable[..., float] | None:
    """Returns the file's function named `reward`, or None if it has none."""
    reward = getattr(import_file(str(file.resolve())), "reward", None)
    check_functions(reward, None, None)
    return reward


@dataclass(frozen=True)
class Task:
    """The prompts of a run, and its functions, which are as in `Session`."""

    prompts: list[Prompt]
    tools: list[Callable[..., Any]]
    reward: Callable[..., Any] | None
    environment: Callable[..., Any] | None
    group_reward: Callable[..., Any] | None
    held_out: dict[str, list[Prompt]]
    """The prompts that `eval.prompts` names, by name."""
    agent: Callable[..., Any] | None = None

    @property
    def functions(self) -> dict[str, Any]:
        """The task's functions, as keyword arguments of `Session` and `RolloutManager`."""
        names = ("tools", "reward", "environment", "group_reward", "agent")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def load(cls, config: Config) -> "Task":
        """Reads the prompts, and imports the functions, that the config names.

        Raises:
            ConfigError: `data.prompts` is not set, nothing gives a reward, or a function cannot be
                imported.
            TaskError: The prompts cannot be read, a function has the wrong form, or the
                environment has no reward and nothing else gives one.
        """
        data, task = config.data, config.task
        scorers = (task.reward, task.environment, task.group_reward, task.agent)
        if data.prompts is None or not any(scorers):
            raise ConfigError(
                "Set data.prompts to a file of prompts, and task.reward to a function or "
                "task.environment to a class, or task.agent to an agent."
            )
        tools = tools_named(task.tools)
        make_tools(tools)  # refuses a bad tool before any model is loaded
        read = partial(data.read, labels_optional=task.reward is None)
        prompts = read(data.prompts)
        held_out = {name: read(source) for name, source in config.eval.prompts.items()}
        reward, environment, group_reward, agent = map(optional_function, scorers)
        reward_functions(reward, environment, group_reward, agent)
        return cls(prompts, tools, reward, environment, group_reward, held_out, agent)

    def check(self, config: Config) -> None:
        """Raises `TaskError` for the first prompt on which a run with `config` would fail."""
        for function in reward_functions(
            self.reward, self.environment, self.group_reward, self.agent
        ):
            check_returns(function)
        check_rollouts(config, self.prompts, self.tools, is_scored=True)
        for prompts in self.held_out.values():
            settings = evaluation_settings(config.rollout, config.eval.rollout)
            check_rollouts(config, prompts, self.tools, is_scored=True, settings=settings)
