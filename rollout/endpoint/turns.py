"""Samples the turn that a request asks for, in the sequence that its messages belong to."""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from rollout.agent_loop import AgentLoop
from rollout.chat.chat_template import Reasoning
from rollout.chat.rendering import call_id
from rollout.chat.text_encoder import TooLongError
from rollout.endpoint.history import History, Place
from rollout.endpoint.protocol import (
    LIMIT_REACHED,
    ApiError,
    ChatRequest,
    Completion,
    stop_strings,
    too_long,
)
from rollout.engine_pool import EngineLease
from rollout.errors import TaskError
from rollout.grammar.calls import Call
from rollout.grammar.turn import TurnRules
from rollout.grammar.turn_forms import TurnForms
from rollout.sampler import SamplingOptions
from rollout.seeds import derived_seed
from rollout.settings import RolloutSettings
from rollout.tools import Tool, checked_tool
from rollout.trajectory import Trajectory

_MAX_MESSAGES = 8192
_IGNORED = "seed frequency_penalty presence_penalty logit_bias logprobs reasoning_effort"

_log = logging.getLogger(__name__)


class Endpoint:
    """What all episodes of an agent share: the rules of their turns, and what has been said."""

    def __init__(self, loop: AgentLoop) -> None:
        self.loop, self.settings = loop, loop.config.settings
        self.forms = lru_cache(64)(self._make_forms)
        self.rules = lru_cache(1024)(self._make_rules)
        self._said: set[str] = set()
        if loop.config.tools:
            _log.warning("An agent sends its own tools, so the task's `tools` are not offered.")

    def _make_forms(self, parallel_calls: bool, schema_json: str, context: int) -> TurnForms:
        self.loop.chat.encoder.require_room(schema_json, context)
        try:
            schema = RolloutSettings(answer_schema=json.loads(schema_json)).answer_schema
        except ValueError as error:
            raise TaskError(f"The schema of response_format cannot be used: {error}") from None
        own = {"parallel_calls": parallel_calls, "answer_schema": schema, "tool_choice": "auto"}
        return TurnForms(self.loop.chat, self.settings.model_copy(update=own))

    def _make_rules(self, forms: TurnForms, tools_json: str, context: int) -> TurnRules:
        self.loop.chat.encoder.require_room(tools_json, context)
        tools = [Tool(checked_tool(one), has_own_schema=True) for one in json.loads(tools_json)]
        if tools:
            self.loop.require_tool_results()
        return TurnRules(forms, self.loop.grammars, {tool.name: tool for tool in tools})

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            _log.warning("%s", text)

    def note_ignored(self, asked: Mapping[str, object], sampling: Mapping[str, object]) -> None:
        for name in ("temperature", "top_p", "top_k"):
            if asked.get(name) not in (None, own := sampling.get(name)):
                self.say_once(f"The agent asks for another {name}, but the run's {own} holds.")
        for name in filter(asked.get, _IGNORED.split()):
            self.say_once(f"The agent asks for {name}, which the endpoint ignores.")


class Turns:
    """Samples the turns of one episode. Several may be under way at once."""

    def __init__(
        self, endpoint: Endpoint, episode: Trajectory, lease: EngineLease, options: SamplingOptions
    ) -> None:
        self._endpoint, self._loop, self._settings = endpoint, endpoint.loop, endpoint.settings
        self._episode, self._lease, self._options = episode, lease, options
        self._history = History(self._loop.chat, self._settings.preamble)
        self.sequences: list[Trajectory] = []
        self._begun = 0
        self._starts: Counter[int] = Counter()
        self._unanswered: dict[str, int] = {}
        """For each call's id, its index in the episode's `tool_calls`."""
        self._was_refused = False

    def _choice(self, request: ChatRequest, rules: TurnRules) -> str:
        """A request's choice holds. Without one, the run's is that of the episode's first turn."""
        choice, run = request.choice, self._settings.tool_choice
        if choice is None:
            is_first = not self._begun and (run == "required" or run in rules.tools)
            choice = run if rules.tools and (is_first or run == "none") else "auto"
        if choice not in ("auto", "none", *rules.tools) and not (
            rules.tools and choice == "required"
        ):
            raise TaskError(f"tool_choice is `{choice}`, but the tools are {list(rules.tools)}.")
        if choice == "auto" and rules.tools and self._begun == self._settings.max_turns - 1:
            self._say_limit("rollout.max_turns, where the model must answer")
            return "none"
        return choice if rules.tools else "none"

    def _say_limit(self, limit: str) -> None:
        self._endpoint.say_once(f"An agent's episode has reached {limit}. Raise it to allow more.")

    def _beyond(self, limit: str) -> Completion:
        """Returns an empty turn, at which most agents stop and give their reward. Later, raises."""
        self._say_limit(limit)
        if self._was_refused:
            raise ApiError(f"The episode has reached {limit}.", LIMIT_REACHED)
        self._was_refused = True
        return Completion("", "", {}, is_cut=True, prompt_tokens=0, tokens=0)

    def _note_results(self, place: Place) -> None:
        calls = self._episode.tool_calls
        for message in place.messages:
            if (at := self._unanswered.pop(str(message.get("tool_call_id")), None)) is not None:
                calls[at] = replace(calls[at], result=message["content"])

    def _new_sequence(self, place: Place, tokens: list[int]) -> Trajectory:
        """Its seed depends on its history, and not on the order in which calls happen to arrive."""
        episode, after = self._episode, place.after
        self._starts[place.key] += 1
        sequence = Trajectory(
            episode.prompt,
            (after.sequence.tokens[: after.tokens] if after else []) + tokens,
            messages=after.sequence.messages[: after.messages] if after else [],
            tool_calls=episode.tool_calls,
            faults=episode.faults,
            seed=derived_seed(episode.seed, place.key, self._starts[place.key]),
        )
        self.sequences.append(sequence)
        return sequence

    def _record(self, call: Call, rules: TurnRules) -> str:
        """Adds a call to the episode, and returns the id that the client gets for it."""
        calls = self._episode.tool_calls
        given_id = call_id(len(calls))
        self._unanswered[given_id] = len(calls)
        calls.append(rules.tools[call.name].unanswered(call.arguments))
        return given_id

    def _completion(
        self,
        sequence: Trajectory,
        read: list[Call | None] | None,
        rules: TurnRules,
        stops: list[str],
    ) -> Completion:
        """Splits the sequence's last turn into reasoning, text and calls."""
        chat, content, tokens = self._loop.chat, sequence.answer, len(sequence.turns[-1].tokens)
        markers, text = chat.markers, sequence.messages[-1]["content"].lstrip()
        reasoning, was_open = "", chat.reasoning_after(sequence.tokens[:-tokens]) is Reasoning.OPEN
        if was_open or text.startswith(markers.start):
            reasoning = text.removeprefix(markers.start).partition(markers.end)[0].strip()
        calls = [call for call in read or () if call and call.name in rules.tools]
        if calls:
            trigger = self._loop.forms.syntax.format.trigger
            content = "" if markers.answer else content.partition(trigger)[0].rstrip()
        content = min((content.partition(stop)[0] for stop in stops), key=len, default=content)
        by_id = {self._record(call, rules): call for call in calls}
        prompt_tokens = len(sequence.tokens) - tokens
        return Completion(content, reasoning, by_id, read is None, prompt_tokens, tokens)

    def _read(self, request: ChatRequest, context: int) -> tuple[TurnRules, Place, list[int]]:
        """Returns a request's rules, its place in the history, and the tokens that it adds."""
        settings, parallel = self._settings, request.parallel_tool_calls
        schema = request.answer_schema if request.response_format else settings.answer_schema
        tools_json = json.dumps(request.tools or [])
        try:
            if len(request.messages) > _MAX_MESSAGES:
                raise TooLongError
            parallel = settings.parallel_calls if parallel is None else parallel
            forms = self._endpoint.forms(parallel, json.dumps(schema), context)
            rules = self._endpoint.rules(forms, tools_json, context)
            place = self._history.find(tools_json, request.messages, context)
            self._note_results(place)
            tokens = self._history.encode(place, rules, context)
        except TooLongError:
            raise too_long(context) from None
        if (length := len(tokens) + (place.after.tokens if place.after else 0)) >= context:
            raise too_long(context, length)
        return rules, place, tokens

    async def take(self, request: ChatRequest, context: int) -> Completion | None:
        """Returns the reply to a request, or None if the rollout was told to stop.

        Raises `ApiError` or `TaskError` for a bad request. Whatever it raises, it adds no token.
        """
        rules, place, tokens = self._read(request, context)
        choice, options = self._choice(request, rules), self._options
        self._endpoint.note_ignored(request.model_extra or {}, options.sampling)
        continued = place.after.sequence if place.after and place.after.is_last else None
        room = options.max_response_tokens - sum(one.response_length for one in self.sequences)
        room -= len(tokens) if continued else 0
        if self._begun >= self._settings.max_turns:
            return self._beyond("rollout.max_turns")
        if room <= 0:
            return self._beyond("the run's limit on response tokens")
        sequence = continued or self._new_sequence(place, tokens)
        sequence.add_given(tokens if continued else [])
        sequence.messages += place.messages
        room = min(room, request.max_completion_tokens or request.max_tokens or room)
        stops = stop_strings(request.stop)
        stop = [*stop_strings(options.sampling.get("stop")), *stops] or None
        options = replace(
            options,
            sampling={**options.sampling, "stop": stop},
            max_response_tokens=sequence.response_length + room,
        )
        turns = len(sequence.turns)
        self._begun += 1
        try:
            calls = await self._loop.take_turn(sequence, rules, self._lease, options, choice)
        finally:
            if len(sequence.turns) == turns:
                self._begun -= 1
                self._undo(sequence, place, len(tokens))
        if len(sequence.turns) == turns:
            if sequence.unfinished:
                return None
            raise too_long(context)  # it has moved to an engine with a smaller one
        completion = self._completion(sequence, calls, rules, stops)
        self._history.add(place, completion, sequence)
        return completion

    def _undo(self, sequence: Trajectory, place: Place, given: int) -> None:
        """Takes back the messages that no turn has followed."""
        if not (sequence.turns and place.after):
            self.sequences.remove(sequence)
            return
        for values in (sequence.tokens, sequence.loss_mask, sequence.rollout_log_probs):
            del values[len(values) - given :]
        del sequence.messages[place.after.messages :]
