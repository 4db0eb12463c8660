"""Prompts, and slime's JSONL files of them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout.errors import TaskError

Message = Mapping[str, Any]


def check_messages(messages: Iterable[object]) -> None:
    for message in messages:
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or message.get("tool_calls"))
        ):
            raise TaskError(f"a message needs a role and text content, unlike {message!r:.80}")


@dataclass(frozen=True)
class Prompt:
    content: str | Sequence[Message]
    """A user's words, or a conversation."""
    label: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.content, str | list | tuple) or not self.content:
            raise TaskError(f"a prompt is text or a list of messages, not {self.content!r:.80}")
        check_messages(self.messages)

    @property
    def messages(self) -> list[Message]:
        if isinstance(self.content, str):
            return [{"role": "user", "content": self.content}]
        return list(self.content)


def _parse(line: str, input_key: str, label_key: str | None) -> Prompt:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise TaskError(f"not JSON ({reason}). Write one JSON object per line") from None
    if not isinstance(row, dict):
        raise TaskError("not a JSON object. Write one JSON object per line")
    for option, key in (("input_key", input_key), ("label_key", label_key)):
        if key is not None and key not in row:
            raise TaskError(f"no {key!r} among the keys {list(row)}. Add it, or set {option}")
    return Prompt(row[input_key], row.get(label_key), row.get("metadata") or {})


def read_prompts(
    path: str | Path, input_key: str = "prompt", label_key: str | None = "label"
) -> list[Prompt]:
    """Reads one JSON object per line. With `label_key=None` the rows need no label."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TaskError(f"Cannot read the prompts in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise TaskError(f"{path} is not UTF-8 text. Save the prompts as UTF-8 JSONL.") from None
    prompts = []
    for number, line in enumerate(text.split("\n"), 1):  # not splitlines: JSON may hold U+2028
        try:
            if line.strip():
                prompts.append(_parse(line, input_key, label_key))
        except TaskError as error:
            raise TaskError(f"{path}, line {number}: {error}.") from None
    if not prompts:
        raise TaskError(f"{path} holds no prompts. Write one JSON object per line.")
    return prompts
