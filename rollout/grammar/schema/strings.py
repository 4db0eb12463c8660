"""Translates a schema's pattern into grammar nodes, for a JSON string or for raw text."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cache
from itertools import groupby
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from rollout.grammar.nodes import Chars, Form, Lexeme, OneOf, Repeated, any_of

Ranges = tuple[tuple[int, int], ...]
Spelling = Callable[[Ranges], Form]
"""Returns the node for the ways to write one character of a set."""

MAX_COUNT = 1000
"""A larger count takes a backend too long to compile, so validation enforces it."""
_LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
ANY: Ranges = ((0, _SURROGATES[0] - 1), (_SURROGATES[1] + 1, _LAST))
_NEED_ESCAPES: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))


class InexpressibleError(Exception):
    """No grammar says just what a pattern does, so validation has to."""


def ranges_of(chars: Iterable[str]) -> Ranges:
    return tuple((ord(char), ord(char)) for char in chars)


def without(ranges: Ranges, removed: Iterable[tuple[int, int]]) -> Ranges:
    """Returns the sorted ranges of the characters that are not `removed`."""
    kept = list(ranges)
    for low, high in removed:
        parts = (part for a, b in kept for part in ((a, min(b, low - 1)), (max(a, high + 1), b)))
        kept = [(a, b) for a, b in parts if a <= b]
    return tuple(sorted(kept))


def class_members(ranges: Iterable[tuple[int, int]], spell: Callable[[int], str]) -> str:
    """Returns what stands between the brackets of a class, such as `a-z_`."""
    return "".join(spell(a) if a == b else f"{spell(a)}-{spell(b)}" for a, b in ranges)


def _has(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


@cache
def _category(letter: str) -> Ranges:
    """Returns the characters of a class such as `\\d`, which covers all of Unicode."""
    found = re.finditer(rf"\{letter}+", "".join(map(chr, range(_LAST + 1))))
    return without(tuple((one.start(), one.end() - 1) for one in found), [_SURROGATES])


def _any_unicode_escape() -> Form:
    """Returns the four digits after `\\u`. Half of a surrogate pair comes only with the other."""
    digit, d = Chars(((0x30, 0x39), (0x41, 0x46), (0x61, 0x66))), Chars(ranges_of("dD"))
    plain = OneOf(((Chars(without(digit.ranges, d.ranges)), digit), (d, Chars(((0x30, 0x37),)))))
    pair = (d, Chars(ranges_of("89abAB")), digit, digit, "\\u", d, Chars(ranges_of("cdefCDEF")))
    return (OneOf((plain, pair)), digit, digit)


@cache
def in_json(ranges: Ranges) -> Form:
    """The `Spelling` inside a JSON string."""
    if ranges == ANY:
        escapes = OneOf((Chars(ranges_of('"\\/bfnrt')), ("u", _any_unicode_escape())))
        return Chars(without(ANY, _NEED_ESCAPES), ("\\", escapes))
    codes = (code for low, high in _NEED_ESCAPES for code in range(low, high + 1))
    spelled = sorted(json.dumps(chr(code))[1:-1] for code in codes if _has(ranges, code))
    # Grouped, since llguidance limits a grammar's size, and each letter of each key has these.
    escaped = [
        (start, Chars(ranges_of(one[-1] for one in alike)))
        for start, alike in groupby(spelled, lambda one: one[:-1])
    ]
    if plain := without(ranges, _NEED_ESCAPES):
        return Chars(plain, any_of(escaped) or None)
    return any_of(escaped)


@cache
def in_python(quote: str) -> Spelling:
    """Returns the `Spelling` between Python's quotes. Some templates leave line breaks raw."""

    def spell(ranges: Ranges) -> Form:
        plain = without(ranges, ranges_of(f"{quote}\\"))
        if ranges == ANY:
            return Chars(plain, ("\\", Chars(ANY)))
        letters = {quote: quote, "\\": "\\", "\n": "n", "\r": "r", "\t": "t"}
        escaped = any_of(f"\\{one}" for char, one in letters.items() if _has(ranges, ord(char)))
        return Chars(plain, escaped or None) if plain else escaped

    return spell


def key_before(ends: str, taken: Iterable[str]) -> Form:
    """Returns the unquoted keys that are not `taken`, and have none of the characters `ends`."""
    return Lexeme(other_than([*taken, ""], Chars, without(ANY, ranges_of(f"\n{ends}"))))


def raw_before(end: str) -> Spelling:
    """Returns the `Spelling` in unquoted text that is followed by `end`."""

    def spell(ranges: Ranges) -> Form:
        if _has(ranges, ord(end[0])):  # the text could then run past its end
            raise InexpressibleError
        return Chars(ranges)

    return spell


def _members(operation: str, value: Any) -> Ranges:
    """Returns the characters that one item of a parsed pattern matches."""
    match operation:
        case "LITERAL":
            return ((value, value),)
        case "RANGE":
            return (value,)
        case "NOT_LITERAL":
            return without(ANY, [(value, value)])
        case "ANY":
            return without(ANY, ranges_of("\n"))
        case "CATEGORY":
            letter = str(value).rpartition("_")[2][0]
            return _category(letter if "NOT" in str(value) else letter.lower())
        case "IN":
            items = [(str(kind), item) for kind, item in value]
            listed = (one for item in items if item[0] != "NEGATE" for one in _members(*item))
            others = without(ANY, listed)
            return others if items[0][0] == "NEGATE" else without(ANY, others)
    raise InexpressibleError  # such as a look-ahead, a back-reference or a word boundary


def _item(operation: Any, value: Any, spell: Spelling) -> Form:
    match str(operation):
        case "BRANCH":
            return any_of(_sequence(option, spell) for option in value[1])
        case "SUBPATTERN" if not (value[1] or value[2]):  # which would be flags
            return _sequence(value[3], spell)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, inner = value
            return repeated(_sequence(inner, spell), least, most)
    members = without(_members(str(operation), value), [_SURROGATES])
    if not members:
        raise InexpressibleError
    return spell(members)


def _sequence(items: Any, spell: Spelling) -> Form:
    parts = (_item(operation, value, spell) for operation, value in items)
    return tuple(part for part in parts if part != "") or ""


def repeated(form: Form, least: int, most: int | None) -> Form:
    """Returns `Repeated`, loosened where a count is above `MAX_COUNT`."""
    if most == 0 or form == "":
        return ""
    return Repeated(form, min(least, MAX_COUNT), None if most is None or most > MAX_COUNT else most)


def _searched(items: list[Any], spell: Spelling, *, starts: bool, ends: bool) -> Form:
    """Returns the texts in which `items` are found. `starts` and `ends` are their anchors."""
    anchors = [str(value) if str(kind) == "AT" else "" for kind, value in items]
    if anchors[:1] in (["AT_BEGINNING"], ["AT_BEGINNING_STRING"]):
        return _searched(items[1:], spell, starts=True, ends=ends)
    if anchors[-1:] in (["AT_END"], ["AT_END_STRING"]):
        return _searched(items[:-1], spell, starts=starts, ends=True)
    if len(items) == 1 and str(items[0][0]) == "BRANCH":
        options = items[0][1][1]
        return any_of(_searched(list(one), spell, starts=starts, ends=ends) for one in options)
    before, after = ("" if anchored else Repeated(spell(ANY)) for anchored in (starts, ends))
    return (before, _sequence(items, spell), after)


def matching(pattern: str, spell: Spelling) -> Form:
    """Returns the texts in which `pattern` is found. It may raise `InexpressibleError`."""
    try:
        parsed = _parser.parse(pattern)
    except (re.error, OverflowError):  # such as `\p{L}`, which the validator does know
        raise InexpressibleError from None
    if parsed.state.flags & ~re.UNICODE:
        raise InexpressibleError
    return _searched(list(parsed), spell, starts=False, ends=False)


def other_than(words: Iterable[str], spell: Spelling, alphabet: Ranges) -> Form:
    """Returns the texts in `alphabet` that are none of `words`."""
    words = set(words)
    firsts = sorted({word[0] for word in words if word and _has(alphabet, ord(word[0]))})
    options: list[Form] = [] if "" in words else [""]
    options.append((spell(without(alphabet, ranges_of(firsts))), Repeated(spell(alphabet))))
    for first in firsts:
        rests = (word[1:] for word in words if word[:1] == first)
        options.append((spell(ranges_of(first)), other_than(rests, spell, alphabet)))
    return any_of(options)
