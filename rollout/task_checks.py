"""Finds the mistakes in a task's functions that show without running an episode."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import partial
from types import CodeType
from typing import Any

from rollout.environment import (
    Environment,
    EnvironmentFailure,
    new_environment,
    overridden,
    require_environment,
)
from rollout.errors import TaskError

_METHODS = {"reset": ["prompt"], "step": ["episode"], "reward": ["episode"], "close": []}


def _mismatch(function: Any, arguments: list[str]) -> str | None:
    """Returns why `function` cannot be called with `arguments` for a result, or None."""
    if not callable(function):
        return f"it is a {type(function).__name__}, and not a function"
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return "it yields, and must return"
    try:
        # A decorator may supply arguments, so only its own signature counts.
        signature = inspect.signature(function, follow_wrapped=False)
        takes_columns = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
        if takes_columns and "completions" in signature.parameters:
            return (
                "it takes `completions`, as in TRL. `reward=trl_reward(function)` adapts that. "
                "Here a text is `episode.answer`, and the row's columns are in `episode.label` and "
                "`episode.prompt.metadata`"
            )
        signature.bind(*arguments)
    except TypeError as error:
        return f"its signature does not fit ({error})"
    except ValueError:  # a compiled function may have no signature
        pass
    return None


def _check_call(what: str, function: Any, arguments: list[str]) -> None:
    if function is None:
        return
    if problem := _mismatch(function, arguments):
        call = f"({', '.join(arguments)})"
        raise TaskError(f"{what} is called with {call}, but {problem}. Change it to take {call}.")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else [str(constant)]


def _unused_methods(kind: type) -> dict[str, Any]:
    """Returns the public methods that nothing in a class mentions, which are thus not its tools."""
    members = {name: one for base in reversed(kind.__mro__) for name, one in vars(base).items()}
    used = set(_METHODS)
    for member in (one for base in kind.__mro__ for one in vars(base).values()):
        # A property holds its function in `fget`, and a cached one or a partial in `func`.
        function = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "func", member))
        if inspect.isfunction(function):
            used.update(_names_in(function.__code__))
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) and not name.startswith("_") and name not in used
    }


def _check_class(kind: type, *, uses_reward: bool) -> None:
    require_environment(kind)
    unused = _unused_methods(kind)
    for name, arguments in _METHODS.items():
        method, arguments = inspect.getattr_static(kind, name), ["self", *arguments]
        if name == "reward" and not uses_reward:
            continue
        if method is getattr(Environment, name):
            fitting = {k.lower(): k for k, one in unused.items() if not _mismatch(one, arguments)}
            for similar in get_close_matches(name, fitting, cutoff=0.75):
                raise TaskError(
                    f"{kind.__name__}.{fitting[similar]} would never be called. Name it `{name}`, "
                    "or begin its name with _ if it is a helper."
                )
        elif inspect.isfunction(method):
            _check_call(f"{kind.__name__}.{name}", method, arguments)


def _class_of(factory: Any) -> type | None:
    while isinstance(factory, partial):
        factory = factory.func
    return factory if isinstance(factory, type) else None


def check_functions(reward: Any, environment: Any, group_reward: Any, agent: Any = None) -> None:
    """Raises `TaskError` for a wrong signature or a misspelt method. It runs none of them."""
    _check_call("The reward function", reward, ["episode"])
    _check_call("The group's reward function", group_reward, ["episodes"])
    _check_call("`environment`", environment, [])
    _check_call("The agent", agent, ["prompt", "base_url"])
    if agent and environment:
        raise TaskError(
            "An agent plays whole episodes, so nothing would use `environment`. Give one."
        )
    if kind := _class_of(environment):
        _check_class(kind, uses_reward=reward is None)


def _environment_reward(factory: Any) -> Any:
    """Returns an environment's own `reward`. It makes one only if no class shows that."""
    kind = _class_of(factory)
    if kind and issubclass(kind, Environment) and kind.reward is not Environment.reward:
        return kind.reward
    try:
        made = new_environment(factory)
    except EnvironmentFailure as error:
        raise TaskError(str(error)) from error.__cause__
    _check_class(type(made), uses_reward=True)
    if not overridden(made, "reward"):
        raise TaskError(
            f"Nothing gives rewards. Give {type(made).__name__} a method `reward(self, episode)`, "
            "or give a reward function."
        )
    _check_call(f"{type(made).__name__}.reward", made.reward, ["episode"])
    return made.reward


def reward_functions(
    reward: Any, environment: Any, group_reward: Any, agent: Any = None
) -> list[Callable[..., Any]]:
    """Returns what scores a task for training, or raises `TaskError` if nothing can."""
    check_functions(reward, environment, group_reward, agent)
    given = [function for function in (reward, group_reward) if function is not None]
    return given or [agent or _environment_reward(environment)]


def check_returns(function: Callable[..., Any]) -> None:
    """Raises `TaskError` if a reward function's source returns no value anywhere."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):  # there is no source to read
        return
    returns = any(isinstance(node, ast.Return) and node.value for node in ast.walk(definition))
    if not returns and function.__name__ != "<lambda>":
        raise TaskError(f"{function.__qualname__} returns nothing. Make it return the reward.")
