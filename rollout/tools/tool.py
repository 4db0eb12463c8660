"""Wraps typed Python functions as tools.

One pydantic model per tool both gives its schema and validates its calls.
"""

import asyncio
import inspect
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache, partial
from types import MethodType
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic_core import SchemaError, to_jsonable_python

from rollout.errors import TaskError
from rollout.grammar.schema.validation import violations
from rollout.tools.definitions import checked_tool
from rollout.tools.mcp import TIMEOUT_S, McpTool
from rollout.user_calls import call_user
from sglang_bridge.secrets import masked

_RENAMED = "argument "  # no parameter's name has a space


@dataclass(frozen=True)
class ToolCall:
    """One tool call by the model, with its result.

    A call that was cut off has no name, arguments or result.
    """

    name: str | None = None
    """The tool that the model named. None if the call was cut off or malformed."""
    arguments: Any = None
    """The arguments as parsed from the model's text, before validation."""
    result: str | None = None
    """The tool's output or an error message. None if the call was cut off or has no function."""
    _: KW_ONLY
    valid: bool = False
    """Whether the call named a tool and met its schema. A valid call can still raise."""
    failed: bool = False
    """Whether a tool answered with an error: bad arguments, an exception or a timeout."""
    seconds: float | None = field(default=None, compare=False)
    """How long the call took. None unless it named a tool that has a function."""


def _fields(function: Callable[..., Any], tool: str) -> dict[str, Any]:
    """Returns the function's parameters as field definitions for pydantic's `create_model`."""
    hints = get_type_hints(function, include_extras=True)
    fields = {}
    for name, parameter in inspect.signature(function).parameters.items():
        by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if name not in hints or not by_name:
            raise TaskError(f"In the tool {tool}, make `{name}` a typed, named argument.")
        default = ... if parameter.default is parameter.empty else parameter.default
        if name.startswith(("_", "model_")) or name == "Config" or hasattr(BaseModel, name):
            # pydantic keeps such a name for itself, but takes any alias.
            fields[_RENAMED + name] = (Annotated[hints[name], Field(alias=name)], default)
        else:
            fields[name] = (hints[name], default)
    return fields


async def _output(
    function: Callable[..., Any], arguments: Mapping[str, Any], timeout_s: float
) -> tuple[str, bool]:
    """Returns a function's result or error as text, and whether it is an error."""
    timer = asyncio.timeout(timeout_s)
    TIMEOUT_S.set(timeout_s)
    try:
        async with timer:
            is_async = isinstance(function, McpTool)
            value = await call_user(partial(function, **arguments), is_async=is_async)
        if not isinstance(value, str):
            value = json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)
    except Exception as error:
        reason = f"no result after {timeout_s:g} s" if timer.expired() else str(error)
        return f"Error: {reason or type(error).__name__}", True
    return value, False


def _shown(text: str, max_chars: int, variables: Mapping[str, str] | None) -> str:
    """Returns a result as the model sees it: without secrets, and cut to `max_chars`."""
    excess = len(text) - max_chars
    text = masked(text, max_chars, variables)
    if excess > 0:
        text += f"\n[{excess} more characters were cut]"
    return text.encode(errors="replace").decode()  # a lone surrogate would crash the tokenizer


class _SchemaTool(partial[Any]):
    definition: Mapping[str, Any]


def json_tool(definition: Mapping[str, Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a tool that is described by a JSON schema, for wherever a typed function may go.

    Args:
        definition: Its `name`, `description` and schema, in the form of OpenAI, MCP or Anthropic.
        handler: A plain or async function, which gets a valid call's arguments by keyword.

    Raises:
        TaskError: The definition is malformed, or `handler` is no function.
    """
    if not callable(handler):
        raise TaskError(f"A tool's handler is a function, not a {type(handler).__name__}.")
    tool = _SchemaTool(handler)
    tool.definition = checked_tool(definition)
    return tool


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool's definition, and the function that implements it, if any."""

    definition: Mapping[str, Any]
    """The definition in OpenAI's format, which chat templates take."""
    function: Callable[..., Any] | None = None
    """The implementation. None for a tool that a prompt defines and nothing implements."""
    signature: type[BaseModel] | None = None
    """The pydantic model that validates the function's arguments."""
    has_own_schema: bool = False
    """Whether the definition came as data, and not from `signature`."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Tool":
        """Builds a tool from a function's name, docstring and type hints."""
        if isinstance(function, Mapping):
            raise TaskError(
                "A tool's definition needs a handler: `json_tool(definition, handler)`."
            )
        if isinstance(function, McpTool | _SchemaTool):
            return cls(function.definition, function, has_own_schema=True)
        if isinstance(function, MethodType):  # each episode's environment has its own
            return replace(_described_method(function.__func__), function=function)
        return cls._described(function)

    @classmethod
    def _described(cls, function: Callable[..., Any]) -> "Tool":
        name = str(getattr(function, "__name__", function))
        description = inspect.getdoc(function)
        if not name.isidentifier() or not description:
            raise TaskError(f"The tool {name} must be a named function with a docstring.")
        try:
            signature = create_model(
                name, __config__=ConfigDict(extra="forbid"), **_fields(function, name)
            )
            parameters = signature.model_json_schema()
        except (NameError, PydanticUserError, SchemaError) as error:
            raise TaskError(
                f"The tool {name} needs JSON argument types and plain patterns: {error}"
            ) from None
        described = {"name": name, "description": description, "parameters": parameters}
        return cls({"type": "function", "function": described}, function, signature)

    @property
    def name(self) -> str:
        return str(self.definition["function"]["name"])

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The JSON schema of the arguments."""
        given = self.definition["function"].get("parameters")
        return given or {"type": "object", "properties": {}, "additionalProperties": False}

    def _check(self, arguments: Any) -> tuple[dict[str, Any], list[str]]:
        """Returns the validated arguments, and a message for each problem with them."""
        problems = violations(self.parameters, arguments) if self.has_own_schema else []
        if not (problems or isinstance(arguments, dict)):
            problems = ["the arguments are not an object"]
        if problems or self.signature is None:
            return arguments, problems
        try:
            checked = vars(self.signature.model_validate(arguments))
        except ValidationError as error:
            return {}, [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
        except Exception as error:  # a user's validator may raise anything
            return {}, [str(error) or type(error).__name__]
        return {name.removeprefix(_RENAMED): value for name, value in checked.items()}, []

    def unanswered(self, arguments: Any) -> ToolCall:
        """Returns the record of a call that something else will run."""
        return ToolCall(self.name, arguments, valid=not self._check(arguments)[1])

    async def call(self, arguments: Any, timeout_s: float, max_chars: int) -> ToolCall:
        """Validates `arguments`, runs the function, and returns the call with its result.

        Errors and timeouts become the result, so that the model sees them.
        """
        started, failed = time.monotonic(), True
        checked, problems = self._check(arguments)
        if problems:
            value = f"Error: {'; '.join(problems)}"
        elif self.function is None:
            return ToolCall(self.name, arguments, valid=True)
        else:
            value, failed = await _output(self.function, checked, timeout_s)
        seconds = time.monotonic() - started if self.function else None
        variables = self.function.command.given if isinstance(self.function, McpTool) else None
        result = _shown(value, max_chars, variables)
        return ToolCall(
            self.name, arguments, result, valid=not problems, failed=failed, seconds=seconds
        )


@lru_cache(1024)
def _described_method(method: Callable[..., Any]) -> Tool:
    return Tool._described(MethodType(method, object()))


def make_tools(
    functions: Iterable[Callable[..., Any]], others: Mapping[str, Tool] | None = None
) -> dict[str, Tool]:
    """Builds a tool from each function, and returns them by unique name, after any `others`."""
    tools = dict(others or {})
    for tool in map(Tool.of, functions):
        if tool.name in tools:
            raise TaskError(f"Two tools are named {tool.name}. Rename one.")
        tools[tool.name] = tool
    return tools


def tools_for_prompt(
    registered: Mapping[str, Tool], prompt_tools: Sequence[str | Mapping[str, Any]]
) -> dict[str, Tool]:
    """Returns the tools that a prompt offers, by name.

    An entry of `prompt_tools` is the name of a `registered` tool, or a definition. A definition is
    implemented by the registered function of the same name, if there is one.
    """
    tools = []
    for entry in prompt_tools:
        if not isinstance(entry, str):
            tool = registered.get(entry["function"]["name"]) or Tool(entry)
            tools.append(replace(tool, definition=entry, has_own_schema=True))
        elif entry in registered:
            tools.append(registered[entry])
        else:
            raise TaskError(
                f"A prompt names the tool {entry}, which is not among {list(registered)}."
            )
    return {tool.name: tool for tool in tools}
