"""Makes sure that a prompt tells the model of its tools, which not every chat template does."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from rollout.data.prompts import Message
from rollout.errors import TaskError

_log = logging.getLogger(__name__)
Tools = Sequence[Mapping[str, Any]]


def _unnamed(tools: Tools, text: str) -> list[str]:
    names = (tool.get("function", tool)["name"] for tool in tools)
    return [n for n in names if not re.search(rf"(?<![A-Za-z]){re.escape(n)}(?![A-Za-z])", text)]


@dataclass(frozen=True)
class ToolListing:
    """Whether a chat template lists the tools, and what is done if it does not."""

    is_own: bool = True
    template: str | None = None
    """Jinja text, which is given `tools` and ends the system prompt."""
    trigger: str = ""
    """A system prompt that has this start of a call, and the tools' names, lists them itself."""
    is_optional: bool = False
    """Whether the model has no format of its own, so that it may know its tools by heart."""

    @property
    def advice(self) -> str:
        """What a user should know before a run."""
        if self.is_own:
            return ""
        if self.template:
            return "The tools are added to the system prompt, where the template leaves them out."
        return "Its prompts name no tools, so describe yours in rollout.preamble."

    def added_to(self, messages: Sequence[Message], tools: Tools, tokenizer: Any) -> list[Message]:
        """Returns the messages, with the tools at the end of the system prompt."""
        first = messages[0]
        system = first["content"] if first["role"] == "system" else None
        is_listed = system and self.trigger in system and not _unnamed(tools, system)
        if not (self.template and tools) or is_listed:
            return list(messages)
        listing = tokenizer.apply_chat_template(
            [first], tools=list(tools), chat_template=self.template, tokenize=False
        )
        rest = messages if system is None else messages[1:]
        return [{"role": "system", "content": f"{system or ''}\n\n{listing}"}, *rest]

    def check(self, prompt: str, tools: Tools) -> None:
        """Raises `TaskError` if the text of a prompt does not name each tool."""
        if not (missing := _unnamed(tools, prompt)):
            return
        if self.is_optional:
            _warn_once()
            return
        raise TaskError(
            f"The prompt never names the tool {missing[0]}, since the model's chat template leaves "
            "it out. Describe the tools in a system message of rollout.preamble, or give "
            "rollout.call_format a `listing`."
        )


@cache
def _warn_once() -> None:
    _log.warning(
        "The model's chat template knows no tools, and a prompt does not name them. Unless the "
        "model was trained on these tools, show them with worked examples in rollout.preamble."
    )
