"""Finds out how a model writes a turn, by having its chat template write some."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollout.chat.call_formats import FORMATS, CallFormat
from rollout.chat.chat_template import ChatTemplate
from rollout.chat.rendering import ANSWER, ASKING, THINKING, THOUGHT, TRIAL_TOOL, call_id, calling
from rollout.chat.tool_listing import ToolListing
from rollout.errors import TaskError
from rollout.grammar.calls import calls_form, read_calls
from rollout.grammar.xgrammar_backend import matches
from rollout.tools import Tool

_TOOL = Tool(TRIAL_TOOL)
_ARGUMENTS = [
    {"count": 12, "flag": True, "options": {"ids": [1, 2]}, "text": 'One "7391"\ntwo'},
    {"count": -3, "flag": False, "text": "42"},
]
_USUAL_GAP = "\n\n"


@dataclass(frozen=True)
class Spacing:
    """The white space that a model may write at each joint of a turn."""

    lead: tuple[str, ...]
    gap: tuple[str, ...]
    """After reasoning."""


@dataclass(frozen=True)
class CallSyntax:
    """A call format, with the white space that a model's template puts between and after calls."""

    name: str
    format: CallFormat
    tail: str = ""
    evidence: str = "as in its chat template"


def _leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())


def spacing_of(chat: ChatTemplate) -> Spacing:
    """Collects the white space of answers and calls, with and without reasoning."""
    leads, gaps = {""}, set()
    after_reasoning = re.compile(rf"{THOUGHT}\s*{re.escape(chat.markers.end)}(\s*)")
    for reply in (
        {"role": "assistant", "content": ANSWER},
        calling([(_TOOL.name, _ARGUMENTS[0], None)]),
    ):
        for thought in ({}, THINKING):
            with suppress(TaskError):
                text, is_continued = chat.renderer.written({**reply, **thought})
                if is_continued:
                    leads.add(_leading_space(text))
                gaps.update(after_reasoning.findall(text))
    if not gaps and chat.markers.end in chat.renderer.source:  # it drops reasoning
        gaps = {"", "\n", _USUAL_GAP}
    return Spacing(tuple(sorted(leads)), tuple(sorted(gaps or {_USUAL_GAP})))


def _trial(chat: ChatTemplate, call_format: CallFormat, count: int) -> tuple[str, list[Any]]:
    """Returns the template's text of some calls, and the calls that must be read from it."""
    calls = []
    for number, arguments in enumerate(_ARGUMENTS[:count]):
        own = str(number) if re.fullmatch(call_format.id_pattern, "0") else call_id(number)
        if call_format.keywords:  # some of these templates do not escape a quote in a string
            arguments = {**arguments, "text": str(arguments["text"]).replace('"', "")}
        full_id = call_format.full_id.replace("$name", _TOOL.name).replace("$id", own)
        calls.append((_TOOL.name, arguments, full_id))
    return chat.renderer.written(calling(calls))[0], [call[:2] for call in calls]


def _fitted(chat: ChatTemplate, name: str, call_format: CallFormat) -> CallSyntax | None:
    """Returns the syntax, if the grammar allows the template's calls and the parser reads them."""
    for count in (1,) if call_format.separator is None else (2, 1):
        with suppress(TaskError):  # some templates take only one call
            text, expected = _trial(chat, call_format, count)
            found = read_calls(call_format, text, {_TOOL.name: _TOOL})
            if [call and call[:2] for call, _, _ in found] != expected:
                continue
            fitted = call_format
            if count == 2 and not (call_format.opening or str(call_format.separator).strip()):
                fitted = fitted.model_copy(update={"separator": text[found[0][2] : found[1][1]]})
                if str(fitted.separator).strip(" \n,"):
                    continue
            end = text.index(fitted.closing.strip(), found[-1][2]) + len(fitted.closing.strip())
            written, rest = text[found[0][1] + len(fitted.trigger) : end], text[end:]
            first_spelling = fitted.opening + fitted.call[0]
            checked = fitted if first_spelling.startswith(fitted.trigger) else _from_trigger(fitted)
            form = calls_form(checked, [_TOOL], parallel=True, with_trigger=False)
            if matches(form, written):
                return CallSyntax(name, fitted, _leading_space(rest) if rest.strip() else "")
    return None


def _from_trigger(call_format: CallFormat) -> CallFormat:
    """Cuts off what comes before the trigger, which is where the parser starts."""
    spellings = tuple(one[one.index(call_format.trigger) :] for one in call_format.call)
    return call_format.model_copy(update={"call": spellings})


def _described(text: str) -> str | None:
    """Returns the format whose markers a prompt shows the model, if there is one."""
    tagged = {n: one for n, one in FORMATS.items() if one.trigger[0] in "<[]" and not one.keywords}
    shown = [name for name, one in tagged.items() if one.trigger in text]
    for name in shown:
        argument = FORMATS[name].argument
        if argument and argument.split("$")[0].strip() in text:
            return name
    return next((name for name in shown if not FORMATS[name].argument), None)


def _detected(chat: ChatTemplate) -> CallSyntax:
    for name, call_format in FORMATS.items():
        if syntax := _fitted(chat, name, call_format):
            return syntax
    advice = (
        f"Set rollout.call_format to one of {', '.join(FORMATS)}, or describe the format there, as "
        "docs/tool-calls.md shows."
    )
    try:
        text, _ = _trial(chat, FORMATS["hermes"], 1)
        prompt = chat.render([ASKING], [TRIAL_TOOL])
    except TaskError as error:
        raise TaskError(
            f"The model's chat template fails on a tool call, so its format is unknown. {advice} "
            f"({error})"
        ) from None
    if _TOOL.name in text:
        raise TaskError(f"The model writes tool calls in no known format: {text!r:.300}. {advice}")
    if name_shown := _described(prompt):
        return CallSyntax(name_shown, FORMATS[name_shown], evidence="which its prompt asks for")
    marked = [name for name, one in FORMATS.items() if one.trigger in chat.encoder.added]
    if _TOOL.name in prompt and len(marked) == 1:
        return CallSyntax(marked[0], FORMATS[marked[0]], evidence="whose tokens it has")
    if _TOOL.name in prompt or "tool_calls" in chat.renderer.source:
        raise TaskError(f"The model's chat template has tools, but shows no call. {advice}")
    # Such a model learns any format from the examples in its prompt.
    return CallSyntax("hermes", FORMATS["hermes"], evidence="since its chat template has no tools")


def call_syntax(chat: ChatTemplate, chosen: str | CallFormat) -> CallSyntax:
    """Returns the syntax for a `rollout.call_format`. For `auto`, it may raise `TaskError`."""
    if chosen == "auto":
        return _detected(chat)
    name, call_format = (chosen, FORMATS[chosen]) if isinstance(chosen, str) else ("custom", chosen)
    fitted = _fitted(chat, name, call_format)
    return fitted or CallSyntax(name, call_format, evidence="as it was set")


def tool_listing(chat: ChatTemplate, syntax: CallSyntax) -> ToolListing:
    """Returns what it takes for this model's prompts to name their tools."""
    with suppress(TaskError):
        if _TOOL.name in chat.render([ASKING], [TRIAL_TOOL]):
            return ToolListing()
    writes_calls = False
    with suppress(TaskError):
        writes_calls = _TOOL.name in _trial(chat, syntax.format, 1)[0]
    template, trigger = syntax.format.listing, syntax.format.trigger
    return ToolListing(False, template, trigger, is_optional=not writes_calls)
