"""Writes and reads arguments as literals: JSON, Python's, or with a marker around each string."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollout.chat.call_formats import CallFormat
from rollout.grammar.nodes import Form, Lexeme, Until, any_of
from rollout.grammar.schema import strings
from rollout.grammar.schema.json_values import JsonValues, quoted
from rollout.grammar.schema.shapes import Shape, Shapes

_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_SCALAR = re.compile(rf"{'|'.join(_WORDS)}|-?\d+(\.\d+)?([eE][+-]?\d+)?")
_PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_SPACE = re.compile(r"\s*")
_AFTER_KEYWORD, _AFTER_BARE_KEY = "=,() ", ":,{}"


def raw_text(shape: Shape, end: str) -> Form:
    """Returns a shape's strings without escapes, each followed by `end`."""
    for pattern in shape.all("pattern"):
        with suppress(strings.InexpressibleError):
            return (Lexeme(strings.matching(pattern, strings.raw_before(end))), end)
    return Until(end)


def word(text: str) -> Form:
    """Returns a node for `text` that stays text, even if it spells a special token."""
    return Lexeme(text) if text else ""


class PythonValues(JsonValues):
    """Python's literals and JSON's, which templates mix."""

    def _string(self, shape: Shape) -> Form | None:
        forms = (quoted(shape, quote, strings.in_python(quote)) for quote in "'\"")
        return any_of(filter(None, forms)) or None

    def _scalar(self, value: Any) -> Form:
        return any_of([super()._scalar(value), Lexeme(repr(value))])

    def _pair(self, name: str | None, value: Form, taken: Sequence[str]) -> Form:
        if name is not None:
            return super()._pair(name, value, taken)
        keys = ((q, strings.other_than(taken, strings.in_python(q), strings.ANY), q) for q in "'\"")
        return (Lexeme(any_of(keys)), self._colon, value)


def _keyword(name: str | None, value: Form, taken: Sequence[str]) -> Form:
    return (strings.key_before(_AFTER_KEYWORD, taken) if name is None else word(name), "=", value)


class _MarkedValues(JsonValues):
    """Gemma's notation, as in `{city:<|"|>Oslo<|"|>,days:[1,2]}`."""

    def __init__(self, shapes: Shapes, quote: str, *, sorted_keys: bool) -> None:
        super().__init__(shapes, sorted_keys=sorted_keys)
        self._quote, self._comma = quote, ","

    def _string(self, shape: Shape) -> Form | None:
        return (self._quote, raw_text(shape, self._quote))

    def _scalar(self, value: Any) -> Form:
        if isinstance(value, str):
            return (self._quote, word(value), self._quote)
        return any_of(["null", "None"]) if value is None else super()._scalar(value)

    def _pair(self, name: str | None, value: Form, taken: Sequence[str]) -> Form:
        key = strings.key_before(_AFTER_BARE_KEY, taken) if name is None else word(name)
        return (key, ":", value)


def _unescaped(found: re.Match[str]) -> str:
    """As in Python, an unknown escape keeps its backslash."""
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, found[0])


class _Reader:
    """Reads Python's literals, or with a `quote`, Gemma's. It raises `ValueError` for others."""

    def __init__(self, text: str, at: int, quote: str | None = None) -> None:
        self._text, self.at, self._quote = text, at, quote

    def _match(self, pattern: re.Pattern[str] | str) -> str:
        """Consumes white space and `pattern`, and returns the text of that, or "" if it differs."""
        space = _SPACE.match(self._text, self.at)
        found = re.compile(pattern).match(self._text, space.end() if space else self.at)
        self.at = found.end() if found else self.at
        return found[0] if found else ""

    def _string(self) -> str | None:
        if self._quote:
            quote = re.escape(self._quote)
            marked = self._match(f"(?s){quote}.*?{quote}")
            return marked[len(self._quote) : -len(self._quote)] if marked else None
        if not (literal := self._match(_PYTHON_STRING)):
            return None
        try:
            text = json.loads(literal, strict=False)
        except ValueError:
            text = _ESCAPE.sub(_unescaped, literal[1:-1])
        # Half of a surrogate pair is no character, and no tokenizer could encode it again.
        return str(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

    def _expect(self, punctuation: str) -> None:
        if not self._match(re.escape(punctuation)):
            raise ValueError

    def _key(self) -> str:
        key = self._string()
        if key is None and self._quote:
            key = self._match(f"[^{_AFTER_BARE_KEY}]+") or None
        if key is None:
            raise ValueError
        self._expect(":")
        return key

    def _goes_on(self, closing: str, *, is_first: bool) -> bool:
        if self._match(f",?\\s*{re.escape(closing)}"):
            return False
        if not is_first:
            self._expect(",")
        return True

    def value(self) -> Any:
        if (text := self._string()) is not None:
            return text
        if self._match(r"\["):
            items: list[Any] = []
            while self._goes_on("]", is_first=not items):
                items.append(self.value())
            return items
        if self._match(r"\{"):
            members: dict[str, Any] = {}
            while self._goes_on("}", is_first=not members):
                key = self._key()
                members[key] = self.value()
            return members
        scalar = self._match(_SCALAR)
        return _WORDS[scalar] if scalar in _WORDS else json.loads(scalar)

    def keywords(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        while key := self._match(f"{',' if arguments else ''}\\s*[^{_AFTER_KEYWORD}]+\\s*="):
            arguments[key.strip(",= \n")] = self.value()
        return arguments


def python_value(text: str) -> Any:
    """Returns the value that all of `text` is in Python or in JSON, or raises `ValueError`."""
    reader = _Reader(text, 0)
    value = reader.value()
    if text[reader.at :].strip():
        raise ValueError
    return value


class LiteralArguments:
    """The arguments of one tool, in a format that has no `argument`."""

    def __init__(self, call_format: CallFormat, schema: Mapping[str, Any]) -> None:
        self._format, self._schema = call_format, schema

    def form(self) -> Form:
        """Returns the grammar of all arguments."""
        style, shapes = self._format, Shapes(self._schema)
        options = {"compact": style.compact, "sorted_keys": style.sorted_keys}
        if style.keywords:
            return PythonValues(shapes, **options).all_members(_keyword)
        values = JsonValues(shapes, **options)
        if style.quote:
            values = _MarkedValues(shapes, style.quote, sorted_keys=style.sorted_keys)
        return values.grammar(values.value((self._schema, {"type": "object"})) or "{}")

    def read(self, text: str, start: int) -> tuple[Any, int]:
        """Returns the arguments from `start` on, and where they end. It may raise `ValueError`."""
        if not (self._format.keywords or self._format.quote):
            return json.JSONDecoder().raw_decode(text, start)
        reader = _Reader(text, start, self._format.quote)
        return reader.keywords() if self._format.keywords else reader.value(), reader.at
