"""Describes how each model family writes its tool calls."""

import re
from os.path import commonprefix
from typing import Any, Literal, Self

from jinja2 import Environment, TemplateSyntaxError
from pydantic import BaseModel, Field, field_validator, model_validator

PLACEHOLDER = re.compile(r"\$(name|arguments|id|key|type|value)")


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
    """One argument, with `$key`, perhaps `$type`, `$value` and perhaps `$key` again.

    Without this or `keywords`, the arguments are one object.
    """
    types: dict[
        Literal["string", "number", "boolean", "null", "array", "object", "other"], str
    ] = {}
    """The word for `$type`, by JSON type or for any `other`. By default it is the type's name."""
    item: str | None = None
    """If lists and objects are nested `argument` tags too, the key of a list's items."""
    verbatim: tuple[str, str] | None = None
    """Markers that may stand around a string in an `argument`, and are no part of it."""
    keywords: bool = False
    """Whether the arguments are written as in a Python call, such as `a=1, b='c'`."""
    quote: str | None = Field(default=None, min_length=1)
    """The marker around strings, which then have no escapes. Keys are bare, with no spaces."""
    sorted_keys: bool = False
    """Whether an object's keys are in alphabetical order, and not in the schema's."""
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
    listing: str | None = None
    """Jinja text that describes `tools`. It ends the system prompt if the template lists none."""

    @field_validator("call", mode="before")
    @classmethod
    def _as_spellings(cls, call: Any) -> Any:
        return (call,) if isinstance(call, str) else call

    @field_validator("listing")
    @classmethod
    def _is_jinja(cls, listing: str | None) -> str | None:
        try:
            Environment().parse(listing or "")
        except TemplateSyntaxError as error:
            raise ValueError(f"this is no Jinja template: {error}") from None
        return listing

    @model_validator(mode="after")
    def _check_placeholders(self) -> Self:
        for spelling in self.call:
            found = " ".join(one for one in PLACEHOLDER.findall(spelling) if one != "id")
            if not re.fullmatch("(name )+arguments", found):
                raise ValueError("`call` needs $name, and then $arguments")
            if self.trigger not in self.opening + PLACEHOLDER.split(spelling)[0]:
                raise ValueError("`trigger` must come in `opening` or `call`, before $name")
        return self

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        if sum(map(bool, (self.argument, self.keywords, self.quote))) > 1:
            raise ValueError("give only one of `argument`, `keywords` and `quote`")
        pieces = PLACEHOLDER.split(self.argument or "-$key-$value-")
        fields = " ".join(pieces[1::2])
        if not (re.fullmatch("key (type )?value( key)?", fields) and all(pieces)):
            raise ValueError("`argument` needs $key and then $value, with text around each")
        if self.types and "type" not in fields:
            raise ValueError("`types` needs $type in `argument`")
        if (self.item or self.verbatim) and not self.argument:
            raise ValueError("`item` and `verbatim` need an `argument`")
        if self.item and ("type" in fields or not commonprefix([pieces[0], pieces[4]])):  # noqa: RUF071
            raise ValueError("with `item`, `argument` has no $type, and both its tags start alike")
        return self

    def type_word(self, kind: Any) -> str:
        """Returns what `$type` stands for before a value of this JSON type."""
        kind = "number" if kind == "integer" else kind
        return self.types.get(kind, self.types.get("other", str(kind)))


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_MISTRAL_CALLS = (_OBJECT, f'{_OBJECT[:-1]}, "id": "$id"}}')
_MINIMAX = "]<]minimax[>["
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


def _deepseek(call: str, separator: str) -> CallFormat:
    """DeepSeek's templates list no tools. The listing is that of V3.1's model card."""
    start, end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    example = call.replace("$", "tool_call_")
    joining = (
        "with a newline between them" if separator else "directly without separators or spaces"
    )
    listing = (
        "## Tools\nYou have access to the following tools:\n\n{% for tool in tools %}"
        "### {{ tool.function.name }}\nDescription: {{ tool.function.description }}\n\n"
        "Parameters: {{ tool.function.parameters | tojson }}\n\n{% endfor %}"
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        f"{start}{example}{{additional_tool_calls}}{end}\n\nWhere:\n"
        "- `tool_call_name` must be an exact match to one of the available tools\n"
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters "
        f"Schema\n- For multiple tool calls, chain them {joining}"
    )
    return _block(start, end, call, separator=separator, compact=True, listing=listing)


def _dsml(block: str, tag: str = "｜DSML｜") -> CallFormat:
    return _block(
        f"<{tag}{block}>\n",
        f"\n</{tag}{block}>",
        f'<{tag}invoke name="$name">$arguments\n</{tag}invoke>',
        f'<{tag}invoke name="$name">$arguments\n\n</{tag}invoke>',  # if there are none
        argument=f'\n<{tag}parameter name="$key" string="$type">$value</{tag}parameter>',
        types={"string": "true", "other": "false"},
        separator="\n",
    )


_QWEN3_CODER = _format(
    "<tool_call>",
    "<tool_call>\n<function=$name>$arguments\n</function>\n</tool_call>",
    argument="\n<parameter=$key>\n$value\n</parameter>",
    separator="\n",
)
FORMATS = {
    "hermes": _format("<tool_call>", f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n"),
    "qwen3-coder": _QWEN3_CODER,
    "qwen3-coder-python": _QWEN3_CODER.model_copy(update={"python_values": True}),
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
    "deepseek-v3.1": _deepseek("$name<｜tool▁sep｜>$arguments", ""),
    "deepseek-v3": _deepseek("function<｜tool▁sep｜>$name\n```json\n$arguments\n```", "\n"),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v4.1": _dsml("calls", "｜DSML｜ "),
    "kimi-k3": _block(
        "<|close|>response<|sep|><|open|>tools<|sep|>",
        "<|close|>tools<|sep|><|close|>message<|sep|>",
        '<|open|>call tool="$name" index="$id"<|sep|>$arguments<|close|>call<|sep|>',
        argument='<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>',
        separator="",
        id_pattern="[0-9]{1,6}",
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
    "mistral-list": _block("[TOOL_CALLS][", "]", *_MISTRAL_CALLS, separator=", "),
    "mistral-7b": _format(
        "[TOOL_CALLS]", *_MISTRAL_CALLS, opening="[TOOL_CALLS] [", closing="]", separator=", "
    ),
    "minimax-m3": _block(
        f"{_MINIMAX}<tool_call>\n",
        f"{_MINIMAX}</tool_call>",
        f'{_MINIMAX}<invoke name="$name">$arguments{_MINIMAX}</invoke>\n',
        argument=f"{_MINIMAX}<$key>$value{_MINIMAX}</$key>",
        item="item",
        separator="",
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
    "gemma-4": _format(
        "<|tool_call>",
        "<|tool_call>call:$name$arguments<tool_call|>",
        separator="",
        quote='<|"|>',
        sorted_keys=True,
    ),
    "olmo-3": _block(
        "<function_calls>", "</function_calls>", "$name($arguments)", separator="\n", keywords=True
    ),
    "lfm2": _block(
        "<|tool_call_start|>[",
        "]<|tool_call_end|>",
        "$name($arguments)",
        separator=", ",
        keywords=True,
    ),
    "minicpm-5": _format(
        "<function name=",
        '<function name="$name">$arguments</function>',
        argument='<param name="$key">$value</param>',
        verbatim=("<![CDATA[", "]]>"),
        python_values=True,
        separator="\n",
    ),
    # Last, since other formats hold their triggers.
    "muse": _format(
        "to=",
        'to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">$arguments'
        "\n</atem:invoke>\n</atem:function_calls>",
        argument='\n<atem:parameter name="$key">$value</atem:parameter>',
        separator="<|eom|><|start|>assistant ",
    ),
    "llama3": _format('{"name": ', '{"name": "$name", "parameters": $arguments}'),
}
