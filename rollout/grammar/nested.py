"""Writes and reads arguments whose members are tags too, as in `<ids><item>1</item></ids>`.

Opening and closing tags start with one marker. A string runs up to that marker, so each value's
grammar ends with it.
"""

import re
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from rollout.chat.call_formats import PLACEHOLDER, CallFormat
from rollout.grammar.literals import raw_text, word
from rollout.grammar.nodes import Form, Lexeme
from rollout.grammar.schema import strings
from rollout.grammar.schema.json_values import JsonValues
from rollout.grammar.schema.shapes import Constant, Schemas, Shape, Shapes
from rollout.grammar.tagged import typed

_Tags = list[tuple[str, "_Tags | str"]]


class NestedArguments(JsonValues):
    """The arguments of one tool, in a format that has an `item`."""

    def __init__(self, call_format: CallFormat, schema: Mapping[str, Any]) -> None:
        super().__init__(Shapes(schema), sorted_keys=call_format.sorted_keys)
        self._item_key, self._comma = str(call_format.item), ""
        before, _, self._between, _, end, *echo = PLACEHOLDER.split(str(call_format.argument))
        self._marker = commonprefix([before, end])  # noqa: RUF071
        self._before, self._end = before.removeprefix(self._marker), end.removeprefix(self._marker)
        self._after_echo = echo[1] if echo else None
        self._not_in_key = self._between[0] + self._end[:1]

    def _string(self, shape: Shape) -> Form | None:
        return raw_text(shape, self._marker)

    def _number(self, digits: Form) -> Form:
        return (Lexeme(digits), self._marker)

    def _scalar(self, value: Any) -> Form:
        return (word(value) if isinstance(value, str) else super()._scalar(value), self._marker)

    def _pair(self, name: str | None, value: Form, taken: Sequence[str]) -> Form:
        key = strings.key_before(self._not_in_key, taken) if name is None else word(name)
        echo = "" if self._after_echo is None else (key, self._after_echo)
        return (self._marker, self._before, key, self._between, value, self._end, echo)

    def _item(self, value: Form) -> Form:
        return self._pair(self._item_key, value, ())

    def _enclosed(self, inner: Form, brackets: str) -> Form:
        return (inner, self._marker)

    def form(self) -> Form:
        """Returns the grammar of all arguments."""
        return self.all_members()

    def _tags(self, text: str, at: int) -> tuple[_Tags, int]:
        """Returns the keys and contents of the tags from `at` on, and where they end."""
        start, between = re.escape(self._marker + self._before), re.escape(self._between)
        opening = re.compile(rf"\s*{start}([^\n{re.escape(self._not_in_key)}]+){between}")
        tags: _Tags = []
        while opened := opening.match(text, at):
            inner, at = self._tags(text, opened.end())
            end = text.index(self._marker, at)
            echo = "" if self._after_echo is None else opened[1] + self._after_echo
            closing = self._marker + self._end + echo
            if not text.startswith(closing, end):
                raise ValueError
            tags.append((opened[1], inner or text[at:end]))
            at = end + len(closing)
        return tags, at

    def _containers(self, options: Sequence[Schemas], kind: str) -> list[Shape]:
        shapes = (one for schemas in options for one in self._shapes.of(schemas))
        return [
            one.shape if isinstance(one, Constant) else one for one in shapes if one.type == kind
        ]

    def _value(self, content: _Tags | str, options: Sequence[Schemas]) -> Any:
        """Returns what a tag's content stands for, under any of `options`."""
        if isinstance(content, str):
            return typed(self._shapes, options, content, *([] if content else [[], {}, None]))
        arrays, objects = (self._containers(options, kind) for kind in ("array", "object"))
        if all(key == self._item_key for key, _ in content) and (arrays or not objects):
            items = enumerate(inner for _, inner in content)
            return [self._value(inner, [one.item(at) for one in arrays]) for at, inner in items]
        return self._object(content, objects)

    def _object(self, tags: _Tags, shapes: Sequence[Shape]) -> dict[str, Any]:
        return {key: self._value(inner, [one.member(key) for one in shapes]) for key, inner in tags}

    def read(self, text: str, start: int) -> tuple[dict[str, Any], int]:
        """Returns the arguments from `start` on, and where they end. It may raise `ValueError`."""
        tags, end = self._tags(text, start)
        return self._object(tags, list(self._shapes.objects())), end
