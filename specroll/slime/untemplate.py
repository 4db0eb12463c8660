"""Recovers the messages of a prompt to which slime has applied the chat template.

slime keeps only the text, which suits a sample that uses no tool. One that does needs the template
applied again, with its tools.
"""

import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from rollout.chat.chat_template import ChatTemplate
from rollout.data.prompts import Message
from rollout.errors import TaskError

_MOST_EARLIER_TURNS = 32
_CONTENT = uuid.uuid4().hex
# Some templates write today's date, and a run outlasts the day on which slime read its prompts.
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]{2} \d{4}|[A-Z][a-z]+ \d\d?, \d{4}")


def _undated(text: str) -> re.Pattern[str]:
    return re.compile(f"(?:{_DATE.pattern})".join(map(re.escape, _DATE.split(text))))


def _conversations() -> Iterator[list[str]]:
    """Yields lists of roles. The longest come first, since one message could hold them all."""
    for earlier in range(_MOST_EARLIER_TURNS, -1, -1):
        turns = ["user", "assistant"] * earlier + ["user"]
        yield turns  # first, so that a template's default system prompt stays the template's
        yield ["system", *turns]


@cache
def _frames(chat: ChatTemplate) -> list[tuple[list[str], list[re.Pattern[str]]]]:
    """Returns the roles of each conversation, and the texts that are written around them."""
    frames = []
    for roles in _conversations():
        with suppress(TaskError):
            text = chat.render([{"role": role, "content": _CONTENT} for role in roles], ())
            if len(parts := text.split(_CONTENT)) == len(roles) + 1:
                frames.append((roles, list(map(_undated, parts))))
    return frames


def _contents(text: str, frame: list[re.Pattern[str]]) -> list[str] | None:
    first, *middle, last = frame
    if not (found := first.match(text)):
        return None
    contents = []
    for part in (*middle, re.compile(rf"{last.pattern}\Z")):
        start = found.end()
        if not (found := part.search(text, start)):
            return None
        contents.append(text[start : found.start()])
    return contents


def messages_in(chat: ChatTemplate, text: str) -> list[Message] | None:
    """Returns messages for which the template writes `text`, or None if none are found."""
    for roles, frame in _frames(chat):
        if (contents := _contents(text, frame)) is not None:
            messages: list[Message] = [
                {"role": role, "content": content}
                for role, content in zip(roles, contents, strict=True)
            ]
            if _DATE.sub("", chat.render(messages, ())) == _DATE.sub("", text):
                return messages
    return None
