"""The form of one turn: its reasoning, and then calls or an answer."""

from collections.abc import Collection
from dataclasses import dataclass

from rollout.call_formats import CallFormat
from rollout.chat import THINK_END, THINK_START, Reasoning
from rollout.grammar.forms import Form, FreeText, Json, Maybe, OneOf, Repeated, Until
from rollout.settings import RolloutSettings
from rollout.tools import Tool

_GAP = "\n\n"


@dataclass(frozen=True)
class TurnForm:
    form: Form | None
    """None if anything may be said."""
    after_marker: bool = False
    """The form leaves the reasoning out, and an engine's parser must find its end."""


def _body(
    settings: RolloutSettings, style: CallFormat, tools: Collection[Tool], choice: str
) -> Form:
    answer = None if settings.answer_schema is None else Json(settings.answer_schema)
    markers = (THINK_START, THINK_END)
    if choice == "none":
        return answer or FreeText((*markers, style.trigger) if tools else markers)
    named = [tool for tool in tools if choice in ("auto", "required", tool.name)]
    calls: Form = OneOf(tuple(map(style.after_trigger, named)))
    if settings.parallel_calls and style.separator and choice in ("auto", "required"):
        calls = (calls, Repeated((style.separator + style.trigger, calls)))
    if choice != "auto":
        return (style.trigger, calls)
    return (
        OneOf((answer, (style.trigger, calls)))
        if answer
        else FreeText(markers, style.trigger, calls)
    )


def turn_form(
    settings: RolloutSettings,
    style: CallFormat,
    tools: Collection[Tool],
    choice: str,
    reasoning: Reasoning,
) -> TurnForm:
    """`reasoning` is as the turn's prompt left it."""
    limits_reasoning = settings.reasoning == "none" or settings.max_reasoning_chars
    if not (tools or settings.answer_schema is not None or limits_reasoning):
        return TurnForm(None)
    body = _body(settings, style, tools, choice)
    if reasoning is Reasoning.CLOSED or (
        reasoning is Reasoning.ABSENT and settings.reasoning == "none"
    ):
        return TurnForm(body)
    if settings.boundary == "parser":
        return TurnForm((_GAP, body), after_marker=True)
    rest = (Until(THINK_END, (style.trigger,), settings.max_reasoning_chars), _GAP)
    if reasoning is Reasoning.OPEN:
        return TurnForm((rest, body))
    block = (THINK_START, rest)
    must_reason = settings.reasoning == "required" and not isinstance(body, FreeText)
    return TurnForm((block if must_reason else Maybe(block), body))
