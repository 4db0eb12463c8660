"""Validates a tool that is defined as data, and brings it into OpenAI's format."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rollout.errors import TaskError
from rollout.grammar.schema.json_values import json_form
from rollout.grammar.schema.validation import check_schema, standardised

# OpenAI's key, and then those of MCP, Anthropic, Gemini and Bedrock.
_SCHEMA_KEYS = (
    "parameters",
    "inputSchema",
    "input_schema",
    "parametersJsonSchema",
    "parameters_json_schema",
)


def object_if_text(value: Any) -> Any:
    """Parses the JSON text of an object, and returns anything else as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value.strip() or "{}")
            return parsed if isinstance(parsed, dict) else value
    return value


@lru_cache(4096)
def _check_parameters(text: str) -> None:
    """Raises `TaskError` unless the JSON `text` is a valid schema that arguments can meet.

    It is cached because rows mostly repeat their tools, and a check takes a millisecond.
    """
    schema = json.loads(text)
    check_schema(schema)
    json_form(schema, only_objects=True)


def _given_schema(function: Mapping[str, Any]) -> Any:
    """Returns a definition's schema, under whichever key it is."""
    if given := [object_if_text(function[key]) for key in _SCHEMA_KEYS if function.get(key)]:
        if any(schema != given[0] for schema in given):
            raise TaskError("given twice, and differ. Keep one")
        return given[0]
    for key, value in function.items():
        is_schema = key == "properties" or (isinstance(value, Mapping) and "properties" in value)
        if is_schema and not re.search("(?i)output|response|return", key):
            raise TaskError(f"under the unknown key {key!r}. Put their schema under `parameters`")
    return {}


def _checked_schema(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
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
    function: Any = tool
    if isinstance(tool, Mapping):
        function = tool.get("function", tool.get("toolSpec", tool))
    name = function.get("name", "") if isinstance(function, Mapping) else ""
    if not re.fullmatch(r"[\w.-]+", str(name)):
        raise TaskError(f"a tool is a name, or a definition with a plain name, not {tool!r:.80}")
    try:
        schema = _checked_schema(_given_schema(function))
    except TaskError as error:
        raise TaskError(f"the parameters of the tool {name} are {error}") from None
    fields = {}
    for key, value in function.items():
        if key in _SCHEMA_KEYS:
            fields["parameters"] = schema
        elif key != "type":
            fields[key] = value
    return {"type": "function", "function": fields}
