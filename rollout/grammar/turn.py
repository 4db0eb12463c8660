"""Chooses the grammar of each turn, checks that an engine can apply it, and parses the reply.

A turn consists of optional reasoning, followed by tool calls or an answer.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import cast, get_args

from rollout.chat.chat_template import Reasoning
from rollout.errors import TaskError
from rollout.grammar.calls import Call, read_calls
from rollout.grammar.constraint import Backend, Constraint, Grammars
from rollout.grammar.schema.json_values import json_form
from rollout.grammar.schema.validation import violations
from rollout.grammar.turn_forms import TurnForms
from rollout.settings import RolloutSettings
from rollout.tools import Tool
from sglang_bridge.engine_status import ServerInfo
from sglang_bridge.versions import Traits

# A reasoning parser that masks tool calls masks one fixed string, whatever the call format. The
# string differs between parsers, and is known for these.
_KNOWN_PARSERS = ("qwen3", "qwen3-thinking")
_PARSER_CALL_START = "<tool_call>"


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


def check_tool_choice(settings: RolloutSettings, tools: Collection[str]) -> None:
    """Raises `TaskError` if the first turn must call a tool that is not among `tools`."""
    choice = settings.tool_choice
    if settings.forces_a_call and not (choice in tools or (tools and choice == "required")):
        raise TaskError(
            f"tool_choice is `{choice}`, but the tools are {list(tools)}. Give that tool, or "
            "choose auto, none, required or a tool's name."
        )


class TurnRules:
    """Builds the constraint of each turn and parses its text, for one set of tools."""

    def __init__(self, forms: TurnForms, grammars: Grammars, tools: Mapping[str, Tool]) -> None:
        chat, settings = forms.chat, forms.settings
        check_tool_choice(settings, tools)
        self._syntax = forms.syntax if tools else None
        self.listing = forms.listing if tools else None
        self.tools = tools
        self.definitions = [tool.definition for tool in tools.values()]
        for name, tool in tools.items():
            try:
                json_form(tool.parameters, only_objects=True)
            except TaskError as error:
                raise TaskError(f"The parameters of the tool {name} are {error}.") from None
        self._chat = chat
        self._grammars = grammars
        self._settings = settings
        self._forms = forms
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
        if not self._forms.constrains(self.tools):
            return None
        if engine.grammar_backend not in get_args(Backend):
            raise TaskError(
                f"{engine.url} has the grammar backend {engine.grammar_backend}, whose masks "
                "cannot be checked. Start it with --grammar-backend xgrammar or llguidance."
            )
        backend, stops = cast(Backend, engine.grammar_backend), self._chat.grammar_stops
        if backend == "llguidance" and not engine.traits.guidance_knows_all_stops:
            stops = (self._chat.tokenizer.eos_token_id,)
        shape = self._forms.of(self.tools, turn_state.choice, turn_state.reasoning, stops)
        marker = self._chat.encode(self._chat.markers.end) if shape.after_marker else ()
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

    def compile_all(self, engine: ServerInfo, reasoning: Reasoning) -> None:
        """Builds the constraint of each kind of turn. Raises `TaskError` if one cannot be built."""
        turns = {0, min(1, self._settings.max_turns - 1), self._settings.max_turns - 1}
        for choice in {self.turn_state(turn, []).choice for turn in turns}:
            self.constraint(TurnState(choice, reasoning), engine)

    def _is_answer(self, content: str) -> bool:
        schema = self._settings.answer_schema
        try:
            return schema is not None and not violations(schema, json.loads(content))
        except (json.JSONDecodeError, RecursionError):
            return False

    def read(self, turn_state: TurnState, text: str) -> tuple[str, list[Call | None]]:
        """Returns a turn's text without its reasoning, and the tool calls in that text.

        A call that is cut off or malformed is None, and ends the list.
        """
        markers = self._chat.markers
        if turn_state.reasoning is Reasoning.OPEN or text.lstrip().startswith(markers.start):
            text = text.partition(markers.end)[2].lstrip("\n")
        elif markers.skip and text.lstrip().startswith(markers.skip):
            text = text.partition(markers.skip)[2].lstrip("\n")
        if markers.aside and text.lstrip().startswith(markers.aside):
            text = text.partition(markers.end)[2]
        answer = text.removesuffix(self._chat.answer_tail)
        if markers.answer and text.lstrip().startswith(markers.answer):
            return answer.partition(markers.answer)[2], []
        is_answer = turn_state.choice == "auto" and self._is_answer(answer)
        if turn_state.choice == "none" or is_answer or not self._syntax:
            return answer, []
        return answer, [call for call, _, _ in read_calls(self._syntax.format, text, self.tools)]
