"""Finds the sampled tokens that a request's messages continue, and encodes only what is new."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import xxhash

from rollout.chat.chat_template import ChatTemplate
from rollout.data.prompts import Message, checked_messages
from rollout.endpoint.protocol import Completion
from rollout.errors import TaskError, shown
from rollout.grammar.calls import Call
from rollout.grammar.turn import TurnRules
from rollout.trajectory import Trajectory
from sglang_bridge.secrets import masked

_NUMBERS_ALIKE = json.JSONDecoder(parse_int=float)  # JavaScript writes 1.0 as 1
_BETWEEN = f"\n{uuid.uuid4().hex}\n"
_SORTED = json.JSONEncoder(sort_keys=True)


@dataclass(frozen=True)
class Reply:
    """A turn that the client was given, and where it ends in its sequence."""

    completion: Completion
    sequence: Trajectory
    tokens: int
    messages: int

    @property
    def is_last(self) -> bool:
        return len(self.sequence.tokens) == self.tokens

    def likeness(self, message: Message) -> tuple[bool, bool, bool]:
        """Tells apart equal replies to one history, whose reasoning may differ."""
        ids = [call.get("id") for call in message.get("tool_calls") or ()]
        has_reasoning = message.get("reasoning_content") == self.completion.reasoning
        return ids == list(self.completion.calls), has_reasoning, self.is_last


@dataclass(frozen=True)
class Place:
    """Where a request stands among the turns of its episode."""

    key: int
    """A hash of its tools and messages."""
    after: Reply | None
    """The latest turn up to which its messages are unchanged."""
    messages: Sequence[Message]
    """The messages after that turn, or all of them, without secrets."""


def _call_essence(call: Mapping[str, Any]) -> tuple[str, Any]:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return name, _NUMBERS_ALIKE.decode(text)
    except ValueError:
        return name, arguments


def _without_secrets(messages: Sequence[Message]) -> list[Message]:
    """Masks them all at once, since each call of `masked` reads the whole environment."""
    texts = masked(_BETWEEN.join(one["content"] for one in messages)).split(_BETWEEN)
    return [{**one, "content": text} for one, text in zip(messages, texts, strict=False)]


class History:
    """The turns of one episode, each under a hash of the conversation that ends with it."""

    def __init__(self, chat: ChatTemplate, preamble: Sequence[Message]) -> None:
        self._chat, self._preamble = chat, preamble
        self._replies: dict[int, list[Reply]] = {}
        self._calls: dict[str, Call] = {}

    def _key_after(self, key: int, message: Message) -> int:
        """Adds a message to a hash, without what clients drop or respell when they send it back."""
        role, content = message.get("role"), message.get("content") or ""
        if not isinstance(content, str):
            content = checked_messages([message])[0]["content"]
        if role == "assistant":
            content = content.rpartition(self._chat.markers.end)[2].strip()
            if calls := message.get("tool_calls"):
                try:
                    content += _SORTED.encode(list(map(_call_essence, calls)))
                except (LookupError, TypeError, AttributeError):
                    raise TaskError(f"a call needs a named `function`: {shown(calls)}") from None
        return xxhash.xxh3_64_intdigest(f"{role} {content}".encode(), key)

    def find(self, tools_json: str, messages: Sequence[Message], limit: int) -> Place:
        """Raises `TaskError` for a malformed message, and `TooLongError` far beyond `limit`."""
        key, after, known = xxhash.xxh3_64_intdigest(tools_json.encode()), None, 0
        for count, message in enumerate(messages, 1):
            key = self._key_after(key, message)
            if replies := self._replies.get(key):
                after, known = max(replies[::-1], key=lambda one: one.likeness(message)), count
        new = checked_messages({**m, "content": m.get("content") or ""} for m in messages[known:])
        for one in new:
            if one["role"] == "developer":  # which many templates would drop
                one["role"] = "system"
        self._chat.require_room(new, limit)  # masking them takes longer
        return Place(key, after, _without_secrets(new))

    def add(self, place: Place, completion: Completion, sequence: Trajectory) -> None:
        """Records the turn with which `sequence` now ends."""
        reply = Reply(completion, sequence, len(sequence.tokens), len(sequence.messages))
        self._replies.setdefault(self._key_after(place.key, completion.message), []).append(reply)
        self._calls |= completion.calls

    def _with_own_id(self, fields: Message, key: str) -> Message:
        """Puts back the id that the model wrote, in a format that has ids."""
        call = self._calls.get(str(fields.get(key)))
        return {**fields, key: call.id} if call and call.id else fields

    def _for_template(self, message: Message) -> Message:
        if calls := message.get("tool_calls"):
            return {**message, "tool_calls": [self._with_own_id(call, "id") for call in calls]}
        if call := self._calls.get(str(message.get("tool_call_id"))):
            return self._with_own_id({"name": call.name, **message}, "tool_call_id")
        return message

    def encode(self, place: Place, rules: TurnRules, limit: int) -> list[int]:
        """Returns the tokens of `place.messages`, up to the model's next turn."""
        chat, messages = self._chat, list(map(self._for_template, place.messages))
        tools, listing = rules.definitions, rules.listing
        if place.after is None:
            return chat.prompt(
                messages, tools, preamble=self._preamble, listing=listing, limit=limit
            )
        last, calls = (
            place.after.sequence.tokens[place.after.tokens - 1],
            place.after.completion.calls,
        )
        results = list(takewhile(lambda message: message["role"] == "tool", place.messages))
        if not 0 < len(results) <= len(calls):
            return chat.next_messages(messages, tools, after=last, limit=limit)
        # Most templates show no ids, so only the order ties a result to its call.
        texts = {str(one.get("tool_call_id")): one["content"] for one in results}
        if len(texts.keys() & calls.keys()) < len(results):  # the client has ids of its own
            texts = {given: one["content"] for given, one in zip(calls, results, strict=False)}
        answered = [(call, texts[given]) for given, call in calls.items() if given in texts]
        return chat.tool_results(
            [(call.name, text) for call, text in answered],
            tools,
            after=last,
            ids=[call.id for call, _ in answered],
            then=messages[len(results) :],
            limit=limit,
        )
