"""Defines `Prompt`, the input of an episode, and validates its messages."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rollout.errors import TaskError, shown
from rollout.tools import checked_tool, object_if_text

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython", "observation")


def _joined(content: object) -> object:
    """Joins OpenAI's list of text parts into the one string that chat templates expect."""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    return content


def with_arguments(call: Any, convert: Callable[[Any], Any]) -> Any:
    """Returns one of a message's `tool_calls`, with its arguments converted."""
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": with_arguments(call["function"], convert)}
    return {**call, "arguments": convert(call["arguments"])} if "arguments" in call else call


def checked_messages(messages: str | Iterable[object]) -> list[dict[str, Any]]:
    """Returns copies of `messages` with lower-case roles and content that is one string.

    A text stands for the user's message. Raises `TaskError` if one lacks a known role or text.
    """
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    checked = []
    for message in messages:
        fields = dict(message) if isinstance(message, Mapping) else {}
        role, content = fields.get("role"), _joined(fields.get("content"))
        if fields.get("tool_calls") and not content:
            content = ""
        if not (isinstance(role, str) and isinstance(content, str)):
            raise TaskError(f"a message needs a role and text content, unlike {shown(message)}")
        if re.search("[\ud800-\udfff]", content):
            raise TaskError(f"half of a surrogate pair is not valid text, in {shown(content)}")
        if role.strip().lower() not in _ROLES:  # templates would drop it
            raise TaskError(f"a role is system, user, assistant or tool, not {role!r:.80}")
        if isinstance(calls := fields.get("tool_calls"), list | tuple):
            # OpenAI's messages hold arguments as JSON text, which a template would quote again.
            fields["tool_calls"] = [with_arguments(call, object_if_text) for call in calls]
        # A dataset pads with nulls, and a template would take a null `tool_calls` for a call.
        fields = {key: value for key, value in fields.items() if value is not None}
        checked.append(fields | {"role": role.strip().lower(), "content": content})
    return checked


@dataclass(frozen=True)
class Prompt:
    """The input of an episode.

    Raises:
        TaskError: The content, the metadata or a tool is malformed.
    """

    content: str | Sequence[Message]
    """The text of one user message, or a list of chat messages."""
    label: Any = None
    """The expected answer, or any other value that the reward function needs."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Extra data, which the reward function can read and which is saved with the trajectory."""
    tools: Sequence[str | Mapping[str, Any]] | None = None
    """The names or definitions of this prompt's tools. None offers all of the manager's."""
    _origin: ClassVar[str | None] = None
    """The file and line, for a prompt that was read from one."""

    def __post_init__(self) -> None:
        if not isinstance(self.content, str | list | tuple) or not self.content:
            raise TaskError(f"a prompt is text or a list of messages, not {self.content!r:.80}")
        _ = self.messages  # raises if one is invalid
        if not isinstance(self.metadata, Mapping):
            raise TaskError(f"metadata is an object, not {self.metadata!r:.80}")
        if self.tools is not None:
            if not isinstance(self.tools, list | tuple):
                raise TaskError(f"tools are a list, not {self.tools!r:.80}")
            tools = [one if isinstance(one, str) else checked_tool(one) for one in self.tools]
            object.__setattr__(self, "tools", tools)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The content as a list of chat messages."""
        return checked_messages(self.content)
