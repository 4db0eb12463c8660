"""Chooses the grammar of each turn, checks that an engine can apply it, and parses the reply.

A turn consists of optional reasoning, followed by tool calls or an answer.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import cast, get_args

from rollout.chat_template import THINK_END, THINK_START, ChatTemplate, Reasoning
from rollout.errors import TaskError
from rollout.grammar.call_formats import Call, CallFormat, format_for, parse_calls
from rollout.grammar.constraint import Backend, Constraint, Grammars
from rollout.grammar.nodes import Form, FreeText, Json, Maybe, OneOf, Repeated, Until
from rollout.schemas import violations
from rollout.settings import RolloutSettings
from rollout.tools import Tool
from sglang_bridge.engine_status import ServerInfo
from sglang_bridge.versions import Traits

_GAP = "\n\n"
# A reasoning parser that masks tool calls masks one fixed string, whatever the call format. The
# string differs between parsers, and is known for these.
_KNOWN_PARSERS = ("qwen3", "qwen3-thinking")
_PARSER_CALL_START = "<tool_call>"


@dataclass(frozen=True)
class TurnForm:
    """The grammar nodes of one turn, before they are written for a backend."""

    form: Form | None
    """The root node, or None if the turn is unconstrained."""
    after_marker: bool = False
    """Whether `form` leaves out the reasoning, so that the engine's parser must find its end."""


def _body(
    settings: RolloutSettings, call_format: CallFormat, tools: Collection[Tool], choice: str
) -> Form:
    """Returns the grammar for what follows the reasoning: calls, an answer or either."""
    answer = None if settings.answer_schema is None else Json(settings.answer_schema)
    markers = (THINK_START, THINK_END)
    if choice == "none":
        return answer or FreeText((*markers, call_format.trigger) if tools else markers)
    named = [tool for tool in tools if choice in ("auto", "required", tool.name)]
    calls: Form = OneOf(tuple(map(call_format.after_trigger, named)))
    if settings.parallel_calls and call_format.separator and choice in ("auto", "required"):
        calls = (calls, Repeated((call_format.separator + call_format.trigger, calls)))
    if choice != "auto":
        return (call_format.trigger, calls)
    return (
        OneOf((answer, (call_format.trigger, calls)))
        if answer
        else FreeText(markers, call_format.trigger, calls)
    )


def turn_form(
    settings: RolloutSettings,
    call_format: CallFormat,
    tools: Collection[Tool],
    choice: str,
    reasoning: Reasoning,
) -> TurnForm:
    """Returns the grammar nodes of a turn whose tool choice is `choice`.

    `reasoning` is the state of the reasoning block at the end of the turn's prompt.
    """
    limits_reasoning = settings.reasoning == "none" or settings.max_reasoning_chars
    if not (tools or settings.answer_schema is not None or limits_reasoning):
        return TurnForm(None)
    body = _body(settings, call_format, tools, choice)
    if reasoning is Reasoning.CLOSED or (
        reasoning is Reasoning.ABSENT and settings.reasoning == "none"
    ):
        return TurnForm(body)
    if settings.boundary == "parser":
        return TurnForm((_GAP, body), after_marker=True)
    reasoning_tail = (Until(THINK_END, (call_format.trigger,), settings.max_reasoning_chars), _GAP)
    if reasoning is Reasoning.OPEN:
        return TurnForm((reasoning_tail, body))
    block = (THINK_START, reasoning_tail)
    must_reason = settings.reasoning == "required" and not isinstance(body, FreeText)
    return TurnForm((block if must_reason else Maybe(block), body))


@dataclass(frozen=True)
class TurnState:
    """The two inputs to the grammar that vary by turn: tool choice and reasoning state."""

    choice: str
    reasoning: Reasoning


def _incompatibility(engine: ServerInfo, constraint: Constraint | None) -> str | None:
    """Returns why the trainer could not reproduce this engine's masks, and the fix, or None."""
    if engine.enable_strict_thinking:
        return "masks tokens unknown to the trainer. Start it without --enable-strict-thinking"
    if constraint is None:
        return None
    fix = "Start it with --reasoning-parser qwen3, or set rollout.boundary to tag"
    if constraint.marker and not engine.reasoning_parser:
        return f"has no reasoning parser. {fix}"
    if constraint.barred and engine.reasoning_parser not in _KNOWN_PARSERS:
        return f"has the parser {engine.reasoning_parser}, whose masks are unknown. {fix}"
    uses_both = constraint.backend == "llguidance" and engine.reasoning_parser
    if uses_both and not engine.traits.guidance_takes_a_parser:
        return "cannot use llguidance with a reasoning parser before SGLang 1.0. Drop one of them"
    return None


class TurnRules:
    """Builds the constraint of each turn and parses its text, for one set of tools."""

    def __init__(
        self,
        chat: ChatTemplate,
        grammars: Grammars,
        settings: RolloutSettings,
        tools: Mapping[str, Tool],
    ) -> None:
        if settings.forces_a_call and not (
            settings.tool_choice in tools or (tools and settings.tool_choice == "required")
        ):
            raise TaskError(
                f"tool_choice is `{settings.tool_choice}`, but the tools are {list(tools)}. Give "
                "that tool, or choose auto, none, required or a tool's name."
            )
        if any(tool.function for tool in tools.values()):
            chat.require_tool_results()
        self.tools = tools
        self.definitions = [tool.definition for tool in tools.values()]
        self._chat = chat
        self._grammars = grammars
        self._settings = settings
        self._call_format = format_for(settings.call_format, str(chat.tokenizer.chat_template))
        self._constraints: dict[tuple[TurnState, str, Traits], Constraint | None] = {}

    def turn_state(self, turn: int, tokens: list[int]) -> TurnState:
        """Returns the situation of the turn with index `turn`, which follows `tokens`.

        Only the first turn can be forced to call a tool, and the last cannot call one.
        """
        choice = self._settings.tool_choice
        is_last = turn == self._settings.max_turns - 1
        if not self.tools or choice == "none" or is_last:
            choice = "none"
        elif turn:
            choice = "auto"
        return TurnState(choice, self._chat.reasoning_after(tokens))

    def _build_constraint(self, turn_state: TurnState, engine: ServerInfo) -> Constraint | None:
        shape = turn_form(
            self._settings,
            self._call_format,
            self.tools.values(),
            turn_state.choice,
            turn_state.reasoning,
        )
        if shape.form is None:
            return None
        if engine.grammar_backend not in get_args(Backend):
            raise TaskError(
                f"{engine.url} has the grammar backend {engine.grammar_backend}, whose masks "
                "cannot be checked. Start it with --grammar-backend xgrammar or llguidance."
            )
        backend, stops = cast(Backend, engine.grammar_backend), self._chat.grammar_stops
        if backend == "llguidance" and not engine.traits.guidance_knows_all_stops:
            stops = (self._chat.tokenizer.eos_token_id,)
        marker = self._chat.encode(THINK_END) if shape.after_marker else ()
        bars_calls = shape.after_marker and engine.traits.parser_bars_calls
        barred = self._chat.encode(_PARSER_CALL_START) if bars_calls else ()
        return self._grammars.constraint(shape.form, backend, stops, marker, barred)

    def constraint(self, turn_state: TurnState, engine: ServerInfo) -> Constraint | None:
        """Returns the constraint to send to `engine`, or None if the turn is unconstrained.

        Raises `TaskError` if the engine's settings or its version rule the constraint out.
        """
        key = (turn_state, engine.grammar_backend, engine.traits)
        if key not in self._constraints:
            self._constraints[key] = self._build_constraint(turn_state, engine)
        constraint = self._constraints[key]
        if problem := _incompatibility(engine, constraint):
            raise TaskError(f"{engine.url} {problem}.")
        return constraint

    def _is_answer(self, content: str) -> bool:
        schema = self._settings.answer_schema
        try:
            return schema is not None and not violations(schema, json.loads(content))
        except (json.JSONDecodeError, RecursionError):
            return False

    def read(self, turn_state: TurnState, text: str) -> tuple[str, list[Call]]:
        """Returns a turn's text without its reasoning, and the tool calls in that text."""
        if turn_state.reasoning is Reasoning.OPEN or text.lstrip().startswith(THINK_START):
            text = text.partition(THINK_END)[2].lstrip("\n")
        if turn_state.choice == "none" or (turn_state.choice == "auto" and self._is_answer(text)):
            return text, []
        return text, parse_calls(self._call_format, text, self.tools)
