"""Tool calls as Hermes and Qwen3 write them: the grammar of a turn, and the calls in its text."""

import json
from collections.abc import Collection
from typing import Any

from xgrammar.structural_tag import AnyTextFormat

from rollout.errors import TaskError
from rollout.settings import RolloutSettings
from rollout.tools import Tool

_OPEN, _CLOSE = "<tool_call>", "\n</tool_call>"
_FREE_TEXT = {"type": "any_text", "excludes": [_OPEN]}


def _call(tool: Tool) -> dict[str, Any]:
    return {
        "type": "tag",
        "begin": f'{_OPEN}\n{{"name": "{tool.name}", "arguments": ',
        "content": {"type": "grammar", "grammar": tool.grammar},
        "end": "}" + _CLOSE,
    }


def _reasoning(max_chars: int | None) -> dict[str, Any]:
    text: dict[str, Any] = dict(_FREE_TEXT)
    if max_chars:
        if "max_chars" not in AnyTextFormat.model_fields:
            raise TaskError("This xgrammar cannot limit reasoning. Unset max_reasoning_chars.")
        text["max_chars"] = max_chars
    return {"type": "tag", "begin": "<think>", "content": text, "end": "</think>"}


def structural_tag(tools: Collection[Tool], choice: str, settings: RolloutSettings) -> str:
    """One tag spans reasoning and call, so speculation has no boundary to cross."""
    calls = [_call(tool) for tool in tools]
    form: dict[str, Any]
    if choice == "none":
        form = _FREE_TEXT
    elif choice == "auto":
        form = {"type": "triggered_tags", "triggers": [_OPEN], "tags": calls}
    else:
        form = {"type": "or", "elements": calls}
        if settings.reasoning:
            gap = {"type": "const_string", "value": "\n\n"}
            elements = [_reasoning(settings.max_reasoning_chars), gap, form]
            form = {"type": "sequence", "elements": elements}
    return json.dumps({"type": "structural_tag", "format": form})


def parse_calls(text: str) -> list[tuple[str, Any] | None]:
    """Name and arguments of each call in a turn; None for one that is cut off or malformed."""
    calls: list[tuple[str, Any] | None] = []
    while _OPEN in text:
        # JSON has no raw newline in a string, so no argument can spell the closing marker.
        body, closed, text = text.partition(_OPEN)[2].partition(_CLOSE)
        try:
            call = json.loads(body)
            calls.append((call["name"], call["arguments"]) if closed else None)
        except (ValueError, LookupError, TypeError):
            calls.append(None)
    return calls
