"""Defines each model family's tool-call syntax: the grammar to enforce, and how to parse it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from rollout.grammar.nodes import Form, Json, Maybe, OneOf, Regex, Until
from rollout.tools import Tool

Call = tuple[str, Any] | None
"""A tool's name and its arguments, or None for a call that is cut off or malformed."""


class CallFormat(Protocol):
    """The tool-call syntax of one model family."""

    @property
    def trigger(self) -> str:
        """The text that opens a call."""

    @property
    def separator(self) -> str:
        """The text between two calls. It is empty if a turn can hold only one."""

    def after_trigger(self, tool: Tool) -> Form:
        """Returns the grammar for the rest of a call to `tool`, after the trigger."""

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        """Parses the call whose trigger is at `start`, and returns it with its end index.

        Raises `ValueError` or `LookupError` if the call is malformed.
        """


@dataclass(frozen=True)
class _JsonCalls:
    """A syntax in which a call is one JSON object, as for Hermes and Llama 3."""

    trigger: str
    separator: str
    opening: str
    closing: str
    arguments_key: str

    def after_trigger(self, tool: Tool) -> Form:
        head = f'{self.opening}{{"name": "{tool.name}", "{self.arguments_key}": '
        return (head.removeprefix(self.trigger), Json(tool.parameters), "}" + self.closing)

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        call, end = json.JSONDecoder().raw_decode(text, text.index("{", start))
        if not (
            isinstance(call["name"], str) and text[end:].lstrip().startswith(self.closing.strip())
        ):
            raise ValueError
        return (call["name"], call[self.arguments_key]), end


def _string_schema(schema: Any, root_schema: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Returns the string's schema if `schema` is for a string or an optional one, else None.

    The XML syntax writes such values without quotes.
    """
    if not isinstance(schema, Mapping):
        return None
    if "$ref" in schema:
        schema = root_schema.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"), {})
    options = [option for option in schema.get("anyOf", ()) if option != {"type": "null"}]
    if len(options) == 1:
        return _string_schema(options[0], root_schema)
    return schema if schema.get("type") in ("string", ["string", "null"]) else None


class _XmlCalls:
    """Qwen3-Coder's syntax, with a tag for the function and one for each parameter."""

    trigger = "<tool_call>"
    separator = "\n"

    _VALUE_END = "\n</parameter>"
    _FUNCTION = re.compile(r"<tool_call>\s*<function=([^>\n]+)>")
    _PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n(.*?)\n</parameter>", re.DOTALL)
    _END = re.compile(r"\s*</function>\s*</tool_call>")

    def _value(self, schema: Any, root_schema: Mapping[str, Any]) -> Form:
        if (text := _string_schema(schema, root_schema)) is None:
            definitions = {
                key: root_schema[key] for key in ("$defs", "definitions") if key in root_schema
            }
            value_schema = schema if isinstance(schema, Mapping) else {}
            return (Json({**value_schema, **definitions}), self._VALUE_END)
        if options := [text["const"]] if "const" in text else text.get("enum"):
            return OneOf(tuple(f"{option}{self._VALUE_END}" for option in options))
        if "pattern" in text:
            return (Regex(text["pattern"]), self._VALUE_END)
        return Until(self._VALUE_END)

    def after_trigger(self, tool: Tool) -> Form:
        parameters: list[Form] = []
        for name, schema in tool.parameters.get("properties", {}).items():
            form = (f"\n<parameter={name}>\n", self._value(schema, tool.parameters))
            parameters.append(form if name in tool.parameters.get("required", ()) else Maybe(form))
        return (f"\n<function={tool.name}>", *parameters, "\n</function>\n</tool_call>")

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        if not (function := self._FUNCTION.match(text, start)):
            raise ValueError
        name, end, arguments = function[1], function.end(), {}
        root_schema = tools[name].parameters if name in tools else {}
        while parameter := self._PARAMETER.match(text, end):
            key, end = parameter[1], parameter.end()
            arguments[key] = parameter[2]
            if _string_schema(root_schema.get("properties", {}).get(key), root_schema) is None:
                with suppress(ValueError):  # validation then tells the model what is wrong
                    arguments[key] = json.loads(parameter[2])
        if not (closed := self._END.match(text, end)):
            raise ValueError
        return (name, arguments), closed.end()


FORMATS: dict[str, CallFormat] = {
    "hermes": _JsonCalls("<tool_call>", "\n", "<tool_call>\n", "\n</tool_call>", "arguments"),
    "qwen3-coder": _XmlCalls(),
    "llama3": _JsonCalls('{"name": ', "", "", "", "parameters"),
}


def format_for(name: str, chat_template: str) -> CallFormat:
    """Returns the call format `name`. For `auto`, detects it from the chat template's source."""
    if name != "auto":
        return FORMATS[name]
    if "<tool_call>" not in chat_template and "<|start_header_id|>" in chat_template:
        return FORMATS["llama3"]
    return FORMATS["qwen3-coder" if "<function=" in chat_template else "hermes"]


def parse_calls(call_format: CallFormat, text: str, tools: Mapping[str, Tool]) -> list[Call]:
    """Returns the calls in `text`. The first malformed one is None, and ends the list."""
    calls: list[Call] = []
    end = 0
    while (start := text.find(call_format.trigger, end)) >= 0:
        try:
            call, end = call_format.read(text, start, tools)
        except (ValueError, LookupError, RecursionError):
            return [*calls, None]  # what follows may be the inside of an argument
        calls.append(call)
    return calls
