"""Makes the grammar and the parser of a turn's tool calls, from a `CallFormat`."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from rollout.chat.call_formats import PLACEHOLDER, CallFormat
from rollout.grammar.literals import LiteralArguments
from rollout.grammar.nested import NestedArguments
from rollout.grammar.nodes import Chars, Form, Lexeme, Repeated, any_of
from rollout.grammar.schema import strings
from rollout.grammar.tagged import TaggedArguments
from rollout.tools import Tool


class Call(NamedTuple):
    """A call as the model wrote it."""

    name: str
    arguments: Any
    id: str | None = None
    """What the chat template needs to tie a result to it, if the format has ids."""


def _arguments(
    call_format: CallFormat, schema: Mapping[str, Any]
) -> NestedArguments | TaggedArguments | LiteralArguments:
    """Returns the grammar's maker and the parser of a tool's arguments."""
    if call_format.argument:
        return (NestedArguments if call_format.item else TaggedArguments)(call_format, schema)
    return LiteralArguments(call_format, schema)


def _one_call(
    call_format: CallFormat, tools: Mapping[str, Form], skipped: str = "", before: str = ""
) -> Form:
    """Returns any one call, with `before` in place of the text `skipped` at its start."""
    id_form = Lexeme(strings.matching(f"^(?:{call_format.id_pattern})$", Chars))

    def filled(text: str, name: str) -> Form:
        # The name is one text with what is around it, which llguidance can tell from a header.
        pieces: list[Any] = PLACEHOLDER.split(text.replace("$name", name))
        pieces[1::2] = [id_form for _ in pieces[1::2]]
        return tuple(filter(None, pieces)) or ""

    halves = [(before + one.removeprefix(skipped)).split("$arguments") for one in call_format.call]
    heads, tails = zip(*halves, strict=True)
    return any_of(
        (any_of(filled(h, name) for h in heads), arguments, any_of(filled(t, name) for t in tails))
        for name, arguments in tools.items()
    )


def calls_form(
    call_format: CallFormat, tools: Iterable[Tool], *, parallel: bool, with_trigger: bool = True
) -> Form:
    """Returns the grammar of a turn's calls. Without `with_trigger`, it begins after that text."""
    arguments = {tool.name: _arguments(call_format, tool.parameters).form() for tool in tools}
    skipped, opening = "" if with_trigger else call_format.trigger, call_format.opening
    skipped_in_call = skipped.removeprefix(opening) if skipped.startswith(opening) else ""
    parts = [opening[len(skipped) :], _one_call(call_format, arguments, skipped_in_call)]
    if parallel and call_format.separator is not None:
        # As one text with the call's start, which llguidance can then tell from the closing.
        parts.append(Repeated(_one_call(call_format, arguments, before=call_format.separator)))
    return (*parts, call_format.closing)


@cache
def _lenient(text: str, id_pattern: str = "") -> re.Pattern[str]:
    """Returns a pattern for a format's text, which takes any spacing."""
    fields = {"name": r"(?P<name>[\w.-]+)", "id": f"(?P<id>{id_pattern})"}
    pieces = PLACEHOLDER.split(text)
    pieces[::2] = [r"\s*".join(map(re.escape, re.split(r"\s+", piece))) for piece in pieces[::2]]
    pieces[1::2] = [fields[field] for field in pieces[1::2]]
    first, name, rest = "".join(pieces).partition(fields["name"])
    return re.compile(first + name + rest.replace(fields["name"], "(?P=name)"))


def _read(
    call_format: CallFormat, spelling: str, text: str, start: int, tools: Mapping[str, Tool]
) -> tuple[Call, int]:
    """Parses one call in one spelling. Raises `ValueError` if it is not there."""
    head, tail = (_lenient(half, call_format.id_pattern) for half in spelling.split("$arguments"))
    if not (opened := head.match(text, start)):
        raise ValueError
    name = opened["name"]
    schema = tools[name].parameters if name in tools else {}
    arguments, end = _arguments(call_format, schema).read(text, opened.end())
    if not (closed := tail.match(text, end)):
        raise ValueError
    own_id = (opened.groupdict() | closed.groupdict()).get("id")
    full_id = own_id and call_format.full_id.replace("$name", name).replace("$id", own_id)
    return Call(name, arguments, full_id), closed.end()


def _first_match(
    call_format: CallFormat, heads: Iterable[str], text: str, start: int, tools: Mapping[str, Tool]
) -> tuple[Call, int] | None:
    for spelling in heads:
        with suppress(ValueError, RecursionError):
            return _read(call_format, spelling, text, start, tools)
    return None


def read_calls(
    call_format: CallFormat, text: str, tools: Mapping[str, Tool]
) -> list[tuple[Call | None, int, int]]:
    """Returns each call in `text`, with its start and end. A bad one is None, and the last."""
    trigger, opening = call_format.trigger, call_format.opening
    wholes = [opening + one for one in call_format.call]
    first = [whole[whole.index(trigger) :] for whole in wholes]
    later = [f"{call_format.separator} {one}" for one in call_format.call]
    has_more = bool(opening or call_format.closing) and call_format.separator is not None
    found: list[tuple[Call | None, int, int]] = []
    end = 0
    while (start := text.find(trigger, end)) >= 0:
        call, closed = _first_match(call_format, first, text, start, tools), None
        while call:
            found.append((call[0], start, call[1]))
            start, closed = call[1], _lenient(call_format.closing).match(text, call[1])
            call = _first_match(call_format, later, text, start, tools) if has_more else None
        if not closed:
            return [*found, (None, start, len(text))]  # what follows may be inside an argument
        end = closed.end()
    return found
