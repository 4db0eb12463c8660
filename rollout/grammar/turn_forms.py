"""Puts a turn's grammar together: optional reasoning, and then tool calls or an answer."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from rollout.chat.chat_template import ChatTemplate, Reasoning
from rollout.chat.syntax import CallSyntax, Spacing, call_syntax, spacing_of, tool_listing
from rollout.chat.tool_listing import ToolListing
from rollout.errors import TaskError
from rollout.grammar.calls import calls_form
from rollout.grammar.nodes import Form, FreeText, Maybe, Token, Until, any_of
from rollout.grammar.schema.json_values import json_form
from rollout.settings import RolloutSettings
from rollout.tools import Tool


@dataclass(frozen=True)
class TurnForm:
    """The grammar nodes of one turn, before they are written for a backend."""

    form: Form
    after_marker: bool = False
    """Whether `form` leaves out the reasoning, so that the engine's parser must find its end."""


class TurnForms:
    """Makes the grammar nodes of turns, for one model and its settings."""

    def __init__(self, chat: ChatTemplate, settings: RolloutSettings) -> None:
        markers = chat.markers
        if settings.boundary == "parser" and (
            markers.answer or markers.skip not in ("", markers.end)
        ):
            raise TaskError(
                "This model's reasoning is a message of its own, whose end no engine's parser can "
                "hand to a grammar. Set rollout.boundary to tag."
            )
        self.chat, self.settings = chat, settings

    @cached_property
    def syntax(self) -> CallSyntax:
        """How the model calls tools. It raises `TaskError` if that is not known."""
        return call_syntax(self.chat, self.settings.call_format)

    @cached_property
    def listing(self) -> ToolListing:
        return tool_listing(self.chat, self.syntax)

    @cached_property
    def _spacing(self) -> Spacing:
        return spacing_of(self.chat)

    def constrains(self, tools: Collection[object]) -> bool:
        """Returns whether turns that offer these tools have a grammar."""
        settings = self.settings
        limits_reasoning = settings.reasoning == "none" or settings.max_reasoning_chars
        return bool(tools or settings.answer_schema is not None or limits_reasoning)

    def _calls(
        self, tools: Mapping[str, Tool], choice: str, stops: Collection[int], *, with_trigger: bool
    ) -> Form:
        is_open, end = choice in ("auto", "required"), self.chat.call_end
        calls = calls_form(
            self.syntax.format,
            tools.values() if is_open else [tools[choice]],
            parallel=is_open and self.settings.parallel_calls,
            with_trigger=with_trigger,
        )
        ending = "" if end is None or end in stops else Token(end)
        return calls, any_of(["", self.syntax.tail]), ending

    def _body(self, tools: Mapping[str, Tool], choice: str, stops: Collection[int]) -> Form:
        """Returns the grammar for what follows the reasoning: calls, an answer or either."""
        markers, schema = self.chat.markers, self.settings.answer_schema
        excludes, tail = (markers.start, markers.end), self.chat.answer_tail
        trigger = self.syntax.format.trigger if tools else ""
        may_mix = schema is None and not markers.answer  # text, and then calls
        text = FreeText((*excludes, trigger) if trigger and may_mix else excludes)
        answer = text if schema is None else json_form(schema)
        if markers.answer or tail:
            answer = (markers.answer, answer, any_of(["", tail]))
        if may_mix and choice == "auto":
            mixed = FreeText(
                excludes, trigger, self._calls(tools, choice, stops, with_trigger=False)
            )
            return any_of([mixed, answer]) if tail else mixed
        if choice == "none":
            return answer
        aside = Maybe((markers.aside, Until(markers.end))) if markers.aside else ""
        calls = (aside, self._calls(tools, choice, stops, with_trigger=True))
        return any_of([answer, calls]) if choice == "auto" else calls

    def of(
        self, tools: Mapping[str, Tool], choice: str, reasoning: Reasoning, stops: Collection[int]
    ) -> TurnForm:
        """Returns the nodes of a turn whose tool choice is `choice`.

        `reasoning` is the state of that block after the prompt. `stops` end the engine's grammars.
        """
        settings, markers, spacing = self.settings, self.chat.markers, self._spacing
        body = self._body(tools, choice, stops)
        is_free = settings.answer_schema is None and choice in ("auto", "none")
        other_ends = sorted(self.chat.turn_ends.difference(stops))
        ended = (body, any_of(["", *map(Token, other_ends)]))
        leads = [""] if isinstance(body, FreeText) else [*spacing.lead]
        if markers.skip and reasoning is Reasoning.ABSENT:
            leads.append(markers.skip)
        gap = any_of(spacing.gap)
        may_not_reason = reasoning is Reasoning.ABSENT and settings.reasoning == "none"
        if may_not_reason or reasoning is Reasoning.CLOSED:
            return TurnForm((any_of(leads), ended))
        if settings.boundary == "parser":
            return TurnForm((gap, ended), after_marker=True)
        barred = [self.chat.decode([token]) for token in other_ends]
        if tools and not markers.answer:
            barred.append(self.syntax.format.trigger)
        thought = (Until(markers.end, tuple(barred), settings.max_reasoning_chars), gap)
        if reasoning is Reasoning.OPEN:
            return TurnForm((thought, ended))
        # llguidance cannot back out of a text, so the space is split off just as the body's is.
        joined = any_of(lead + markers.start for lead in spacing.lead)
        block = ((any_of(spacing.lead), markers.start) if markers.answer else joined, thought)
        if settings.reasoning == "required" and not is_free:
            return TurnForm((block, ended))
        return TurnForm((any_of([block, *leads]), ended))
