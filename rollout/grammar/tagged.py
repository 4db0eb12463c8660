"""Writes and reads arguments that each have a tag, as in `<parameter=city>Oslo</parameter>`.

A string there has no quotes, so only the schema tells `7` from `"7"`.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rollout.chat.call_formats import PLACEHOLDER, CallFormat
from rollout.grammar.nodes import Chars, Form, Lexeme, Maybe, Repeated, Until, any_of
from rollout.grammar.schema import strings
from rollout.grammar.schema.json_values import JsonValues
from rollout.grammar.schema.shapes import Constant, Schemas, Shape, Shapes

_NOTHING = object()


def _parsed(text: str) -> Any:
    """Returns the value that `text` is in JSON or in Python, or `_NOTHING`."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.strip() in ("True", "False", "None") or text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return _NOTHING


def _is_container(shape: Shape | Constant) -> bool:
    if isinstance(shape, Constant):
        return isinstance(shape.value, list | dict)
    return shape.type in ("object", "array")


class TaggedArguments:
    """The arguments of one tool, in a format that has an `argument`."""

    def __init__(self, call_format: CallFormat, schema: Mapping[str, Any]) -> None:
        assert call_format.argument
        self._format, self._shapes = call_format, Shapes(schema)
        self._before, _, self._between, _, self._end = PLACEHOLDER.split(call_format.argument)
        self._alternatives = list(self._objects((schema,)))

    def _objects(self, schemas: Schemas) -> Iterator[Shape]:
        for shape in self._shapes.of(schemas):
            if isinstance(shape, Constant) and isinstance(shape.value, Mapping):
                properties = {name: {"const": value} for name, value in shape.value.items()}
                fixed = {"properties": properties, "required": list(properties)}
                yield Shape("object", [fixed | {"additionalProperties": False}])
            elif isinstance(shape, Shape) and shape.type == "object":
                yield shape

    def _text(self, shape: Shape) -> Form | None:
        """Returns the grammar of a string, or None if that has to be any text."""
        for pattern in shape.all("pattern"):
            with suppress(strings.InexpressibleError):
                return Lexeme(strings.matching(pattern, strings.raw_before(self._end)))
        return None

    def _value(self, schemas: Schemas) -> Form | None:
        """Returns the grammar of a value and the text after it, or None if there is no value."""
        values = JsonValues(self._shapes, compact=self._format.compact)
        words: list[Form] = []
        typed: list[Form | None] = []
        for shape in self._shapes.of(schemas):
            if isinstance(shape, Constant):
                if isinstance(shape.value, str | bool | None):
                    words.append(Lexeme(str(shape.value)) if shape.value != "" else "")
                if not isinstance(shape.value, str):
                    typed.append(values.of(shape))
            elif shape.type != "string":
                typed.append(values.of(shape))
            elif (text := self._text(shape)) is None:
                return Until(self._end)
            else:
                words.append(text)
            if self._format.python_values and _is_container(shape):
                return Until(self._end)
        if forms := list(filter(None, typed)):
            words.append(values.grammar(any_of(forms)))
        return (any_of(words), self._end) if words else None

    def _form(self, shape: Shape) -> Form | None:
        parts: list[Form] = []
        for name in shape.names:
            if (value := self._value(shape.member(name))) is not None:
                argument = (self._before, Lexeme(name) if name else "", self._between, value)
                parts.append(argument if name in shape.required else Maybe(argument))
            elif name in shape.required:
                return None
        if (value := self._value(shape.member(None))) is not None:
            alphabet = strings.without(strings.ANY, strings.ranges_of(f"\n{self._between[0]}"))
            key = strings.other_than([*shape.names, ""], Chars, alphabet)
            parts.append(Repeated((self._before, Lexeme(key), self._between, value)))
        return tuple(parts) or ""

    def form(self) -> Form:
        """Returns the grammar of all arguments."""
        return any_of(form for form in map(self._form, self._alternatives) if form is not None)

    def _typed(self, name: str, text: str) -> Any:
        members = [shape.member(name) for shape in self._alternatives]
        value = _parsed(text)
        if value is _NOTHING or isinstance(value, str):
            return text
        for candidate in (value, text):
            if any(self._shapes.allows(schemas, candidate) for schemas in members):
                return candidate
        return value  # validation then tells the model what is wrong

    def read(self, text: str, start: int) -> tuple[dict[str, Any], int]:
        """Returns the arguments from `start` on, and the index at which they end."""
        pieces = (self._before.lstrip(), self._between, self._end)
        tag = re.compile(r"\s*{}([^\n]*?){}(.*?){}".format(*map(re.escape, pieces)), re.DOTALL)
        arguments = {}
        while found := tag.match(text, start):
            arguments[found[1]], start = self._typed(found[1], found[2]), found.end()
        return arguments, start
