"""Finds out how a model writes a turn, by having its chat template write some."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollout.chat.call_formats import FORMATS, CallFormat
from rollout.chat.chat_template import TRIAL_TOOL, ChatTemplate, calling
from rollout.data.prompts import Message
from rollout.errors import TaskError
from rollout.grammar.calls import calls_form, read_calls
from rollout.grammar.xgrammar_backend import matches
from rollout.tools import Tool

_QUESTION, _THOUGHT, _ANSWER = "Question 7391", "Thought 7391", "Answer 7391"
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


def _written(chat: ChatTemplate, reply: Message) -> tuple[str, bool]:
    """Returns what the template writes for a reply, and whether that continues its own prompt."""
    question = {"role": "user", "content": _QUESTION}
    prompt = chat.render([question], [TRIAL_TOOL])
    whole = chat.render([question, reply], [TRIAL_TOOL], opens_a_turn=False)
    if whole.startswith(prompt):
        return whole[len(prompt) :], True
    return whole.rpartition(_QUESTION)[2], False


def _leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())


def spacing_of(chat: ChatTemplate) -> Spacing:
    """Collects the white space of answers and calls, with and without reasoning."""
    leads, gaps = {""}, set()
    after_reasoning = re.compile(rf"{_THOUGHT}\s*{re.escape(chat.markers.end)}(\s*)")
    for reply in (
        {"role": "assistant", "content": _ANSWER},
        calling([(_TOOL.name, _ARGUMENTS[0], None)]),
    ):
        for thought in ({}, {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}):
            with suppress(TaskError):
                text, is_continued = _written(chat, {**reply, **thought})
                if is_continued:
                    leads.add(_leading_space(text))
                gaps.update(after_reasoning.findall(text))
    if not gaps and chat.markers.end in chat.source:  # it drops reasoning, and so shows nothing
        gaps = {"", "\n", _USUAL_GAP}
    return Spacing(tuple(sorted(leads)), tuple(sorted(gaps or {_USUAL_GAP})))


def _trial(chat: ChatTemplate, call_format: CallFormat, count: int) -> tuple[str, list[Any]]:
    """Returns the template's text of some calls, and the calls that must be read from it."""
    calls = []
    for number, arguments in enumerate(_ARGUMENTS[:count]):
        own = str(number) if re.fullmatch(call_format.id_pattern, "0") else f"call0000{number}"
        full_id = call_format.full_id.replace("$name", _TOOL.name).replace("$id", own)
        calls.append((_TOOL.name, arguments, full_id))
    return _written(chat, calling(calls))[0], [call[:2] for call in calls]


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
            end = text.index(fitted.closing.strip(), found[-1][2]) + len(fitted.closing.strip())
            written, rest = text[found[0][1] + len(fitted.trigger) : end], text[end:]
            first_spelling = fitted.opening + fitted.call[0]
            checked = fitted if first_spelling.startswith(fitted.trigger) else _from_trigger(fitted)
            form = calls_form(checked, [_TOOL], parallel=True, with_trigger=False)
            if not (fitted.separator or "").strip(" \n,") and matches(form, written):
                return CallSyntax(name, fitted, _leading_space(rest) if rest.strip() else "")
    return None


def _from_trigger(call_format: CallFormat) -> CallFormat:
    """Cuts off what comes before the trigger, which is where the parser starts."""
    spellings = tuple(one[one.index(call_format.trigger) :] for one in call_format.call)
    return call_format.model_copy(update={"call": spellings})


def _described(text: str) -> str | None:
    """Returns the format whose markers a prompt shows the model, if there is one."""
    shown = [name for name, one in FORMATS.items() if one.trigger in text and name != "llama3"]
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
        prompt = chat.render([{"role": "user", "content": _QUESTION}], [TRIAL_TOOL])
    except TaskError as error:
        raise TaskError(
            f"The model's chat template fails on a tool call, so its format is unknown. {advice} "
            f"({error})"
        ) from None
    if _TOOL.name in text:
        raise TaskError(f"The model writes tool calls in no known format: {text!r:.300}. {advice}")
    if name_shown := _described(prompt):
        return CallSyntax(name_shown, FORMATS[name_shown], evidence="which its prompt asks for")
    if _TOOL.name in prompt or "tool_calls" in chat.source:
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
