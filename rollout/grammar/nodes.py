"""Defines the grammar nodes that describe a text, whichever backend enforces it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Until:
    """Matches any text without `excludes`, up to and including the first `end`."""

    end: str
    excludes: tuple[str, ...] = ()
    max_chars: int | None = None


@dataclass(frozen=True)
class FreeText:
    """Matches any text without `excludes`. If `trigger` appears, `then` must follow it."""

    excludes: tuple[str, ...]
    trigger: str = ""
    then: "Form | None" = None


@dataclass(frozen=True)
class Json:
    """Matches JSON that follows `schema`, spaced as by `json.dumps`.

    Spacing is fixed because a weak model would otherwise fill its turn with whitespace.
    """

    schema: Mapping[str, Any]


@dataclass(frozen=True)
class Regex:
    """Matches a regular expression."""

    pattern: str


@dataclass(frozen=True)
class OneOf:
    """Matches any one of `options`."""

    options: tuple["Form", ...]


@dataclass(frozen=True)
class Maybe:
    """Matches `form` or nothing."""

    form: "Form"


@dataclass(frozen=True)
class Repeated:
    """Matches `form` zero or more times."""

    form: "Form"


Form = str | Until | FreeText | Json | Regex | OneOf | Maybe | Repeated | tuple["Form", ...]
"""Any grammar node. A string matches itself, and a tuple matches its members in order."""
