"""Describes how each model family writes its tool calls and marks its reasoning."""

import re
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, Field, field_validator, model_validator

PLACEHOLDER = re.compile(r"\$(name|arguments|id|key|value)")


class CallFormat(BaseModel, extra="forbid", frozen=True):
    """The text of a tool call, from which both its grammar and its parser are made.

    Raises:
        ValidationError: A placeholder is missing, or the trigger is not part of a call.
    """

    trigger: str = Field(min_length=1)
    """The text by which a turn's first call is recognised. It is the start of that call."""
    call: tuple[str, ...] = Field(min_length=1)
    """One call, or several spellings of it, with `$name`, `$arguments` and perhaps `$id`."""
    argument: str | None = None
    """One argument, with `$key` and `$value`. Without this, the arguments are a JSON object."""
    opening: str = ""
    """The text before a turn's first call."""
    separator: str | None = None
    """The text between two calls. None if a turn can hold only one."""
    closing: str = ""
    """The text after a turn's last call."""
    id_pattern: str = "[A-Za-z0-9]{9}"
    """The regular expression of `$id`."""
    full_id: str = "$id"
    """A call's id as the chat template takes it, which may have `$name` too."""
    compact: bool = False
    """Whether JSON may also be written without spaces."""
    python_values: bool = False
    """Whether an argument's list or object may also be written as Python prints it."""
    reasoning: tuple[str, str] | None = None
    """The markers around reasoning. By default they are taken from the chat template."""

    @field_validator("call", mode="before")
    @classmethod
    def _as_spellings(cls, call: Any) -> Any:
        return (call,) if isinstance(call, str) else call

    @model_validator(mode="after")
    def _check_placeholders(self) -> Self:
        for spelling in self.call:
            found = PLACEHOLDER.findall(spelling)
            if [one for one in found if one != "id"] != ["name", "arguments"]:
                raise ValueError("`call` needs $name, and then $arguments")
            if self.trigger not in self.opening + PLACEHOLDER.split(spelling)[0]:
                raise ValueError("`trigger` must come in `opening` or `call`, before $name")
        pieces = PLACEHOLDER.split(self.argument or "-$key-$value-")
        if pieces[1::2] != ["key", "value"] or not all(pieces):
            raise ValueError("`argument` needs $key and then $value, with text around each")
        return self


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_HARMONY_HEADS = (
    " to=functions.$name<|channel|>commentary json",
    " to=functions.$name<|channel|>commentary <|constrain|>json",
    "<|channel|>commentary to=functions.$name <|constrain|>json",
    "<|channel|>commentary to=functions.$name<|constrain|>json",
    "<|channel|>commentary to=functions.$name json",
)


def _format(trigger: str, *call: str, **fields: Any) -> CallFormat:
    return CallFormat(trigger=trigger, call=call, **fields)


def _block(start: str, end: str, *call: str, **fields: Any) -> CallFormat:
    """Returns a format with one pair of markers around all of a turn's calls."""
    trigger = start.rstrip("\n").removesuffix("[")
    return _format(trigger, *call, opening=start, closing=end, **fields)


FORMATS = {
    "hermes": _format("<tool_call>", f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n"),
    "qwen3-coder": _format(
        "<tool_call>",
        "<tool_call>\n<function=$name>$arguments\n</function>\n</tool_call>",
        argument="\n<parameter=$key>\n$value\n</parameter>",
        separator="\n",
    ),
    "glm-4.5": _format(
        "<tool_call>",
        "<tool_call>$name$arguments\n</tool_call>",
        argument="\n<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>",
        separator="\n",
    ),
    "glm-4.7": _format(
        "<tool_call>",
        "<tool_call>$name$arguments</tool_call>",
        argument="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
        separator="",
    ),
    "deepseek-v3.1": _block(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        separator="",
        compact=True,
    ),
    "deepseek-v3": _block(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        separator="\n",
        compact=True,
    ),
    "kimi-k2": _block(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments"
        "<|tool_call_end|>",
        separator="",
        id_pattern="[0-9]{1,6}",
        full_id="functions.$name:$id",
        compact=True,
    ),
    "gpt-oss": _format(
        "to=functions.", *(f"{head}<|message|>$arguments" for head in _HARMONY_HEADS), compact=True
    ),
    "mistral": _format(
        "[TOOL_CALLS]",
        "[TOOL_CALLS]$name[ARGS]$arguments",
        "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments",
        separator="",
    ),
    "mistral-list": _block(
        "[TOOL_CALLS][", "]", _OBJECT, f'{_OBJECT[:-1]}, "id": "$id"}}', separator=", "
    ),
    "minimax-m2": _block(
        "<minimax:tool_call>\n",
        "\n</minimax:tool_call>",
        '<invoke name="$name">$arguments\n</invoke>',
        argument='\n<parameter name="$key">$value</parameter>',
        separator="\n",
    ),
    "minimax-m1": _block("<tool_calls>\n", "\n</tool_calls>", _OBJECT, separator="\n"),
    "seed-oss": _format(
        "<seed:tool_call>",
        "<seed:tool_call>\n<function=$name>$arguments\n</function>\n</seed:tool_call>",
        argument="\n<parameter=$key>$value</parameter>",
        separator="\n",
        python_values=True,
    ),
    "granite-3": _block("<|tool_call|>[", "]", _OBJECT, separator=", "),
    "nemotron": _block("<TOOLCALL>[", "]</TOOLCALL>", _OBJECT, separator=", "),
    # Last, since other formats hold its trigger.
    "llama3": _format('{"name": ', '{"name": "$name", "parameters": $arguments}'),
}


@dataclass(frozen=True)
class Markers:
    """The text around a model's reasoning. gpt-oss also opens each other message with a header."""

    start: str
    end: str
    answer: str = ""
    aside: str = ""
    """What opens a remark to the user, before a call. It ends as reasoning does."""


_MARKERS = (
    Markers(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        aside="<|channel|>commentary<|message|>",
    ),
    Markers("<seed:think>", "</seed:think>"),
    Markers("[THINK]", "[/THINK]"),
)


def markers_in(template: str) -> Markers:
    """Returns the reasoning markers that a chat template's source has, by default `<think>`."""
    return next((one for one in _MARKERS if one.start in template), Markers("<think>", "</think>"))
