"""Defines the grammar nodes that describe a text, whichever backend enforces it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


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
class Token:
    """Matches one token, and not its spelling in others."""

    id: int


@dataclass(frozen=True)
class Chars:
    """Matches one character in any of some ranges of code points, whose ends are included."""

    ranges: tuple[tuple[int, int], ...]
    escapes: "Form | None" = None
    """The escape sequences that may stand in for the character."""


@dataclass(frozen=True)
class Lexeme:
    """Matches a regular `form`, which has no `Rule`, as one unit of llguidance's lexer.

    That lexer never backtracks, so no lexeme may go on with what can follow another.
    """

    form: "Form"


@dataclass(frozen=True)
class Rule:
    """Matches the rule of this name in the enclosing `Rules`."""

    name: str


@dataclass(frozen=True)
class Rules:
    """Matches `root`, with rules that may refer to each other.

    None has a `FreeText` or a `Token`, and an `Until` there has only its `end`.
    """

    root: "Form"
    rules: Mapping[str, "Form"]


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
    """Matches `form` from `least` to `most` times. None means no limit."""

    form: "Form"
    least: int = 0
    most: int | None = None

    @property
    def count(self) -> str:
        """The count as regular expressions and both backends write it."""
        if (self.least, self.most) == (0, None):
            return "*"
        return f"{{{self.least},{'' if self.most is None else self.most}}}"


Form = (
    str
    | Until
    | FreeText
    | Token
    | Chars
    | Lexeme
    | Rule
    | Rules
    | OneOf
    | Maybe
    | Repeated
    | tuple["Form", ...]
)
"""Any grammar node. A string matches itself, and a tuple matches its members in order."""


def any_of(options: Iterable[Form]) -> Form:
    """Returns the simplest node that matches any of at least one option, which may be empty."""
    listed = list(options)
    filled = tuple(one for at, one in enumerate(listed) if one != "" and one not in listed[:at])
    if not filled:
        return ""
    choice = filled[0] if len(filled) == 1 else OneOf(filled)
    return Maybe(choice) if "" in listed else choice
