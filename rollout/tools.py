"""Typed Python functions as tools. One pydantic model gives the schema and checks the calls."""

import asyncio
import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, ValidationError, create_model
from pydantic_core import SchemaError
from xgrammar import Grammar

from rollout.errors import TaskError
from rollout.trajectory import ToolCall


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name = str(getattr(function, "__name__", function))
        description = inspect.getdoc(function)
        if not self.name.isidentifier() or not description:
            raise TaskError(f"The tool {self.name} must be a named function with a docstring.")
        try:
            self._arguments = create_model(
                self.name, __config__=ConfigDict(extra="forbid"), **self._fields()
            )
            self.parameters = self._arguments.model_json_schema()
            # With free whitespace, a weak model can fill its whole turn with it.
            self.grammar = str(Grammar.from_json_schema(self.parameters, any_whitespace=False))
        except (NameError, PydanticUserError, SchemaError, RuntimeError) as error:
            raise TaskError(
                f"The tool {self.name} needs JSON argument types and plain patterns: {error}"
            ) from None
        self.definition = {
            "type": "function",
            "function": {
                "name": self.name,
                "description": description,
                "parameters": self.parameters,
            },
        }

    def _fields(self) -> dict[str, Any]:
        hints = get_type_hints(self._function, include_extras=True)
        fields = {}
        for name, parameter in inspect.signature(self._function).parameters.items():
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if name not in hints or not by_name:
                raise TaskError(f"In the tool {self.name}, make `{name}` a typed, named argument.")
            required = parameter.default is parameter.empty
            fields[name] = (hints[name], ... if required else parameter.default)
        return fields

    async def call(self, arguments: Any) -> ToolCall:
        """Errors become the result, so that the model sees them."""
        try:
            checked = dict(self._arguments.model_validate(arguments))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return ToolCall(self.name, arguments, f"Error: {'; '.join(problems)}")
        try:
            if inspect.iscoroutinefunction(self._function):
                value = await self._function(**checked)
            else:
                value = await asyncio.to_thread(self._function, **checked)
            result = value if isinstance(value, str) else json.dumps(value, default=str)
        except Exception as error:
            result = f"Error: {str(error) or type(error).__name__}"
        return ToolCall(self.name, arguments, result, valid=True)


def make_tools(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in map(Tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise TaskError(f"Two tools are named {tool.name}. Rename one.")
    return tools
