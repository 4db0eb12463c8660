"""Defines `Prompt`, the input of an episode, and validates its messages and tools."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

from rollout.errors import TaskError
from rollout.grammar.schema.json_values import json_form
from rollout.tools.schemas import check_schema, standardised

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython", "observation")
# OpenAI's key, and then those of MCP, Anthropic, Gemini and Bedrock.
_SCHEMA_KEYS = (
    "parameters",
    "inputSchema",
    "input_schema",
    "parametersJsonSchema",
    "parameters_json_schema",
)


def _joined(content: object) -> object:
    """Joins OpenAI's list of text parts into the one string that chat templates expect."""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    return content


def _object_if_text(value: Any) -> Any:
    """Parses the JSON text of an object, and returns anything else as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return (
                parsed if isinstance(parsed := json.loads(value.strip() or "{}"), dict) else value
            )
    return value


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's messages hold arguments as JSON text, which a template would quote again."""
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _with_parsed_arguments(call["function"])}
    return (
        {**call, "arguments": _object_if_text(call["arguments"])} if "arguments" in call else call
    )


def checked_messages(messages: Iterable[object]) -> list[dict[str, Any]]:
    """Returns copies of `messages` with lower-case roles and content that is one string.

    Raises `TaskError` if a message lacks a known role or valid text.
    """
    checked = []
    for message in messages:
        fields = dict(message) if isinstance(message, Mapping) else {}
        content = _joined(
            fields.get("content") or ("" if fields.get("tool_calls") else fields.get("content"))
        )
        if not (isinstance(fields.get("role"), str) and isinstance(content, str)):
            raise TaskError(f"a message needs a role and text content, unlike {message!r:.80}")
        if re.search("[\ud800-\udfff]", content):
            raise TaskError(f"half of a surrogate pair is not valid text, in {content!r:.80}")
        if (role := fields["role"].strip().lower()) not in _ROLES:  # templates would drop it
            raise TaskError(
                f"a role is system, user, assistant or tool, not {fields['role']!r:.80}"
            )
        if isinstance(calls := fields.get("tool_calls"), list | tuple):
            fields["tool_calls"] = list(map(_with_parsed_arguments, calls))
        # A dataset pads with nulls, and a template would take a null `tool_calls` for a call.
        fields = {key: value for key, value in fields.items() if value is not None}
        checked.append(fields | {"role": role, "content": content})
    return checked


@lru_cache(4096)
def _check_parameters(schema: str) -> None:
    """Raises `TaskError` unless the JSON text `schema` is a valid schema that arguments can meet.

    It is cached because rows mostly repeat their tools, and a check takes a millisecond.
    """
    check_schema(parsed := json.loads(schema))
    json_form(parsed, only_objects=True)


def _parameters_of(function: Mapping[str, Any]) -> Any:
    """Returns a definition's schema, under whichever key it is. Raises `TaskError` if it is bad."""
    given = [_object_if_text(function[key]) for key in _SCHEMA_KEYS if function.get(key)]
    if any(schema != given[0] for schema in given):
        raise TaskError("given twice, and differ. Keep one")
    for key, value in function.items() if not given else ():
        is_schema = key == "properties" or (isinstance(value, Mapping) and "properties" in value)
        if is_schema and not re.search("(?i)output|response|return", key):
            raise TaskError(f"under the unknown key {key!r}. Put their schema under `parameters`")
    if not isinstance(schema := given[0] if given else {}, Mapping):
        raise TaskError("not an object")
    schema = standardised(schema["json"] if list(schema) == ["json"] else schema)
    has_keywords = any(re.fullmatch(r"\$.*|.*[pP]roperties", key) for key in schema)
    are_schemas = [isinstance(one, Mapping) and "type" in one for one in schema.values()]
    if schema and all(are_schemas) and not has_keywords:
        raise TaskError('no schema. Put them in {"type": "object", "properties": ...}')
    _check_parameters(json.dumps(schema))
    return schema


def checked_tool(tool: object) -> dict[str, Any]:
    """Returns a tool's validated definition in OpenAI's format, which chat templates take."""
    function = (
        tool.get("function", tool.get("toolSpec", tool)) if isinstance(tool, Mapping) else None
    )
    if not isinstance(function, Mapping) or not re.fullmatch(
        r"[\w.-]+", str(function.get("name", ""))
    ):
        raise TaskError(f"a tool is a name, or a definition with a plain name, not {tool!r:.80}")
    try:
        schema = _parameters_of(function)
    except TaskError as error:
        raise TaskError(f"the parameters of the tool {function['name']} are {error}") from None
    fields = {
        "parameters" if key in _SCHEMA_KEYS else key: schema if key in _SCHEMA_KEYS else value
        for key, value in function.items()
        if key != "type"
    }
    return {"type": "function", "function": fields}


@dataclass(frozen=True)
class Prompt:
    """The input of an episode.

    Raises:
        TaskError: The content, the metadata or a tool is malformed.
    """

    content: str | Sequence[Message]
    """The text of one user message, or a list of chat messages."""
    label: Any = None
    """The expected answer, or any other value that the reward function needs."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Extra data, which the reward function can read and which is saved with the trajectory."""
    tools: Sequence[str | Mapping[str, Any]] | None = None
    """The names or definitions of this prompt's tools. None offers all of the manager's."""
    _origin: ClassVar[str | None] = None
    """The file and line, for a prompt that was read from one."""

    def __post_init__(self) -> None:
        if not isinstance(self.content, str | list | tuple) or not self.content:
            raise TaskError(f"a prompt is text or a list of messages, not {self.content!r:.80}")
        _ = self.messages  # raises if one is invalid
        if not isinstance(self.metadata, Mapping):
            raise TaskError(f"metadata is an object, not {self.metadata!r:.80}")
        if self.tools is not None:
            if not isinstance(self.tools, list | tuple):
                raise TaskError(f"tools are a list, not {self.tools!r:.80}")
            object.__setattr__(
                self,
                "tools",
                [one if isinstance(one, str) else checked_tool(one) for one in self.tools],
            )

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The content as a list of chat messages."""
        is_text = isinstance(self.content, str)
        return checked_messages(
            [{"role": "user", "content": self.content}] if is_text else self.content
        )
