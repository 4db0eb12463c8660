"""The shape of a text, whichever library enforces it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Until:
    """Any text, and then the first `end`."""

    end: str
    excludes: tuple[str, ...] = ()
    max_chars: int | None = None


@dataclass(frozen=True)
class FreeText:
    """Any text. Once it spells `trigger`, `then` must follow."""

    excludes: tuple[str, ...]
    trigger: str = ""
    then: "Form | None" = None


@dataclass(frozen=True)
class Json:
    """Spaced as `json.dumps` does it: with free whitespace, a weak model fills its turn with it."""

    schema: Mapping[str, Any]


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class OneOf:
    options: tuple["Form", ...]


@dataclass(frozen=True)
class Maybe:
    form: "Form"


@dataclass(frozen=True)
class Repeated:
    """Zero or more times."""

    form: "Form"


Form = str | Until | FreeText | Json | Regex | OneOf | Maybe | Repeated | tuple["Form", ...]
"""A string stands for itself, and a tuple for its members in turn."""
