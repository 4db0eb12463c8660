"""Writes and reads arguments that each have a tag, as in `<parameter=city>Oslo</parameter>`.

A string there has no quotes, so only the schema or the tag's type tells `7` from `"7"`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollout.chat.call_formats import PLACEHOLDER, CallFormat
from rollout.grammar.literals import PythonValues, python_value, raw_text, word
from rollout.grammar.nodes import Form, Maybe, Repeated, Until, any_of
from rollout.grammar.schema import strings
from rollout.grammar.schema.json_values import JsonValues
from rollout.grammar.schema.shapes import Constant, Schemas, Shape, Shapes


def _parsed(text: str) -> Any:
    """Returns the value that `text` is in JSON or in Python, or else `text`."""
    for parse in (json.loads, python_value):
        with suppress(ValueError, RecursionError):
            value = parse(text)
            return text if isinstance(value, str) else value
    return text


def typed(shapes: Shapes, options: Sequence[Schemas], text: str, *others: Any) -> Any:
    """Returns what unquoted `text` stands for under any of `options`, perhaps one of `others`."""
    value = _parsed(text)
    for candidate in (value, text, *others):
        if any(shapes.allows(schemas, candidate) for schemas in options):
            return candidate
    return value  # validation then tells the model what is wrong


class TaggedArguments:
    """The arguments of one tool, in a format that has an `argument`."""

    def __init__(self, call_format: CallFormat, schema: Mapping[str, Any]) -> None:
        assert call_format.argument
        self._format, self._shapes = call_format, Shapes(schema)
        opening, self._end = call_format.argument.split("$value")
        self._before, self._between = opening.split("$key")
        self._alternatives = list(self._shapes.objects())

    def _text(self, shapes: Sequence[Shape | Constant], end: str) -> Form:
        """Returns the grammar of a value of any of `shapes`, and of the `end` after it."""
        kind = PythonValues if self._format.python_values else JsonValues
        values = kind(self._shapes, compact=self._format.compact)
        has_type = "$type" in self._between
        words: list[Form] = []
        literals: list[Form | None] = []
        for shape in shapes:
            if isinstance(shape, Shape) and shape.type == "string":
                words.append(raw_text(shape, end))
                continue
            is_word = shape.type == "string" or (shape.type in ("boolean", "null") and not has_type)
            if isinstance(shape, Constant) and is_word:
                words.append((word(str(shape.value)), end))
            if shape.type != "string":
                literals.append(values.of(shape))
        if forms := list(filter(None, literals)):
            words.append((values.grammar(any_of(forms)), end))
        return Until(end) if Until(end) in words else any_of(words)

    def _argument(self, shape: Shape, name: str | None) -> Form | None:
        """Returns the grammar of one argument, or with None, of any that `shape` does not name."""
        by_tag: dict[str, list[Shape | Constant]] = {}
        for one in self._shapes.of(shape.member(name)):
            tag = self._between.replace("$type", self._format.type_word(one.type))
            by_tag.setdefault(tag, []).append(one)
        key = strings.key_before(self._between[0], shape.names) if name is None else word(name)
        end = self._end if name is None else self._end.replace("$key", name)
        end, echo, rest = end.partition("$key")
        texts = {tag: self._text(shapes, end) for tag, shapes in by_tag.items()}
        value = any_of((tag, text) for tag, text in texts.items() if text)
        return (self._before, key, value, echo and key, rest) if value else None

    def _form(self, shape: Shape) -> Form | None:
        parts: list[Form] = []
        for name in sorted(shape.names, key=str.lower) if self._format.sorted_keys else shape.names:
            if argument := self._argument(shape, name):
                parts.append(argument if name in shape.required else Maybe(argument))
            elif name in shape.required:
                return None
        if argument := self._argument(shape, None):
            parts.append(Repeated(argument))
        return tuple(parts) or ""

    def form(self) -> Form:
        """Returns the grammar of all arguments."""
        return any_of(form for form in map(self._form, self._alternatives) if form is not None)

    def _value(self, found: Mapping[str, str]) -> Any:
        text, (opening, closing) = found["value"], self._format.verbatim or ("", "")
        if opening and text.startswith(opening) and text.endswith(closing):
            return text.removeprefix(opening).removesuffix(closing)
        if "type" in found:
            return text if found["type"] == self._format.type_word("string") else _parsed(text)
        return typed(self._shapes, [one.member(found["key"]) for one in self._alternatives], text)

    def read(self, text: str, start: int) -> tuple[dict[str, Any], int]:
        """Returns the arguments from `start` on, and the index at which they end."""
        fields = {
            "key": r"(?P<key>[^\n]*?)",
            "type": r"(?P<type>[^\n]*?)",
            "value": "(?P<value>.*?)",
        }
        pieces = PLACEHOLDER.split(str(self._format.argument).lstrip())
        pieces[::2] = map(re.escape, pieces[::2])
        pieces[1::2] = [fields.pop(field, "(?P=key)") for field in pieces[1::2]]
        tag, arguments = re.compile(r"\s*" + "".join(pieces), re.DOTALL), {}
        while found := tag.match(text, start):
            arguments[found["key"]], start = self._value(found.groupdict()), found.end()
        return arguments, start
