"""Applies the model's chat template and returns token ids.

Only prompts and what follows a turn are encoded. Sampled ids are never tokenised again.
"""

import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property
from itertools import zip_longest
from os.path import commonprefix
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from rollout.chat.markers import Markers, markers_of
from rollout.chat.model_files import read_text_config, read_tokenizer, stand_in_template
from rollout.chat.rendering import TRIAL_NAME, TRIAL_TOOL, Renderer, calling
from rollout.chat.text_encoder import TextEncoder, any_of, escaped
from rollout.chat.tool_listing import ToolListing
from rollout.data.prompts import Message
from rollout.errors import TaskError
from specroll_core.model_names import split_revision

_QUESTION = {"role": "user", "content": "-"}

_REPLY = uuid.uuid4().hex
"""Stands in for the assistant's turn. It is random, so that no tool's output can contain it."""
_ANSWER = {"role": "assistant", "content": _REPLY}


class Reasoning(Enum):
    """The state of the model's reasoning block at the end of a prompt."""

    OPEN = "open"
    CLOSED = "closed"
    ABSENT = "absent"


def _as_set(ids: int | list[int] | None) -> set[int]:
    return {ids} if isinstance(ids, int) else set(ids or ())


def _result(call: Mapping[str, Any], output: str) -> Message:
    name = call["function"]["name"]
    return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": output}


class ChatTemplate:
    """A model's tokenizer, chat template and stop tokens.

    `reasoning` has the markers around its reasoning, if those are not in its template.
    """

    def __init__(
        self,
        model: str | Path,
        options: Mapping[str, Any] | None = None,
        reasoning: tuple[str, str] | None = None,
    ) -> None:
        name, revision = split_revision(str(model))
        try:
            self.tokenizer: Any = read_tokenizer(name, revision)
        except (OSError, ValueError) as error:
            raise TaskError(f"Cannot load the tokenizer of {model}: {error}") from None
        if not self.tokenizer.is_fast:
            raise TaskError(f"{model} has no tokenizer.json, which grammars need. Convert it.")
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = stand_in_template(name, revision)
        config = read_text_config(name, revision)
        self.vocab_size: int = config["vocab_size"]
        self.renderer = Renderer(self.tokenizer, dict(options or {}))
        self.render = self.renderer.render
        self._given_markers = reasoning
        stops = _as_set(config.get("eos_token_id"))
        with suppress(OSError):
            generation = GenerationConfig.from_pretrained(name, revision=revision or "main")
            stops |= _as_set(generation.eos_token_id)
        self.grammar_stops = tuple(sorted(stops or _as_set(self.tokenizer.eos_token_id)))
        """The tokens that end a grammar in SGLang."""
        self.stop_tokens = stops | _as_set(self.tokenizer.eos_token_id)
        self.encoder = TextEncoder(self.tokenizer)
        self._any_added = self.encoder.any_added
        self.answer_end, self.call_end = self._turn_ends()
        """The tokens with which the template ends an answer and calls, if it has such."""
        self.turn_ends = {end for end in (self.answer_end, self.call_end) if end is not None}
        self.extra_stops = sorted(self.turn_ends - self.stop_tokens)
        """Those of these tokens at which an engine stops only if it is asked to."""
        self.stop_tokens.update(self.extra_stops)
        self._any_end = any_of(self.decode([one]) for one in self.stop_tokens | self._inner_ends())

    @cached_property
    def markers(self) -> Markers:
        """The markers around reasoning. It raises `TaskError` if they cannot be read."""
        given = self._given_markers
        return Markers(*given) if given else markers_of(self.renderer, self.encoder.added)

    def _added_in(self, text: str) -> list[int]:
        return [self.encoder.added[token] for token in self._any_added.findall(text)]

    def _closing_tokens(self, reply: Message, *following: Message) -> tuple[list[int], list[int]]:
        """Returns the added tokens after a reply's text: its own, and the next message's."""
        with suppress(TaskError):
            closing = self.render([_QUESTION, reply], [TRIAL_TOOL], opens_a_turn=False)
            later = self.render([_QUESTION, reply, *following], [TRIAL_TOOL], opens_a_turn=False)
            if _REPLY in closing and _REPLY in later:
                closing, later = closing.rpartition(_REPLY)[2], later.rpartition(_REPLY)[2]
                return self._added_in(closing), self._added_in(later.removeprefix(closing))
        return [], []

    def _turn_ends(self) -> tuple[int | None, int | None]:
        """Returns the tokens that end an answer and calls. Known stop tokens come first."""
        own, others = self._closing_tokens(_ANSWER, _QUESTION)
        # Some templates, such as GLM's, have only the header of the next message.
        self._ends_with_header = not own
        if not (own or others):
            return None, None
        known = [token for token in own + others[:1] if token in self.stop_tokens]
        answer_end = (known or own[-1:] or others)[0]
        for count in (2, 1):  # DeepSeek-V3's template ends a turn only after a second call
            call = calling([(TRIAL_NAME, {"text": _REPLY}, None)] * count)
            own, others = self._closing_tokens(call, *(_result(c, "-") for c in call["tool_calls"]))
            if own or others:
                break
        known = [token for token in own + others[:1] if token in {*self.stop_tokens, answer_end}]
        written = others if self._ends_with_header else own[-1:]
        return answer_end, (known or written or [answer_end])[0]

    def _inner_ends(self) -> set[int]:
        """Returns the end that an answer gets in mid-conversation, if users' messages have it too.

        gpt-oss and OLMo 3 sample one end, and their templates later write another in its place.
        """
        with suppress(TaskError):
            asking = {"role": "user", "content": _REPLY}
            text = self.render([_QUESTION, _ANSWER, asking], [TRIAL_TOOL], opens_a_turn=False)
            if text.count(_REPLY) == 2:
                answers, users = (set(self._added_in(part)[:1]) for part in text.split(_REPLY)[1:])
                return answers & users if not self.answer_tail else set()
        return set()

    @cached_property
    def answer_tail(self) -> str:
        """What the model writes between an answer and its stop token, such as closing tags."""
        with suppress(TaskError):
            text = self.render([_QUESTION, _ANSWER], [TRIAL_TOOL], opens_a_turn=False)
            if _REPLY in text and self.answer_end is not None:
                tail, end, _ = text.rpartition(_REPLY)[2].partition(self.decode([self.answer_end]))
                return tail.strip() if end else ""
        return ""

    def encode(self, text: str) -> list[int]:
        return self.encoder.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False))

    def text_of_turn(self, tokens: Sequence[int], *, is_finished: bool) -> str:
        """Decodes a turn, without the stop token or other special token that finished it."""
        last = self.tokenizer.backend_tokenizer.decode(tokens[-1:], skip_special_tokens=True)
        is_marker = is_finished and (tokens[-1] in self.stop_tokens or not last)
        return self.decode(tokens[:-1] if is_marker else tokens)

    def _tokens_of_turns(self, *, opens_a_turn: bool) -> set[str]:
        found = {self.decode([token]) for token in self.stop_tokens}
        turns = [_QUESTION, {"role": "assistant", "content": "-"}, _QUESTION]
        for first in ([], [{"role": "system", "content": "-"}]):
            with suppress(TaskError):
                text = self.render([*first, *turns], (), opens_a_turn=opens_a_turn)
                found.update(self._any_added.findall(text))
        return found

    @cached_property
    def _reasoning_tokens(self) -> set[str]:
        """The markers, and those of their tokens that have no other use."""
        markers = {self.markers.start, self.markers.end}
        parts = set(self._any_added.findall(" ".join(markers)))
        return markers | (parts - self._tokens_of_turns(opens_a_turn=False))

    @cached_property
    def _turn_tokens(self) -> set[str]:
        """The added tokens that open and end turns. Not all are marked special, as in DeepSeek."""
        return self._tokens_of_turns(opens_a_turn=True) - self._reasoning_tokens

    @cached_property
    def _any_turn_token(self) -> re.Pattern[str]:
        return any_of(self._turn_tokens)

    @cached_property
    def _any_control(self) -> re.Pattern[str]:
        """Matches what no prompt may spell. Instructions may have `<think>`, or `/nothink`."""
        special = {t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special}
        control = (special | self._turn_tokens) - self._reasoning_tokens
        return any_of(token for token in control if not token.startswith("/"))

    def _as_text(self, message: Message, *, is_observed: bool) -> Any:
        """Escapes a prompt's message. An assistant's keeps the markers of reasoning and calls."""
        if message["role"] == "assistant":
            return escaped(message, self._any_turn_token)
        is_output = is_observed or message["role"] not in ("system", "developer", "user")
        return escaped(message, self._any_added if is_output else self._any_control)

    def require_room(self, messages: Sequence[Message], limit: int | None) -> None:
        """Raises `TooLongError` for messages far beyond `limit` tokens, without rendering them."""
        # A template may drop an assistant's reasoning.
        contents = (one["content"] for one in messages if one["role"] != "assistant")
        self.encoder.require_room("\n".join(contents), limit)

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        preamble: Sequence[Message] = (),
        listing: ToolListing | None = None,
        is_observed: bool = False,
        limit: int | None = None,
    ) -> list[int]:
        """Returns the tokens of `preamble` and `messages`, followed by the generation prompt.

        No message or tool can spell a control token, and if the messages are an environment's
        (`is_observed`), no added token. Only `preamble`, which is a setting, is taken as it is.
        Raises `TooLongError` rather than encode text that is far beyond `limit` tokens. With a
        `listing`, it adds the tools if need be, and raises `TaskError` if one is still not named.
        """
        self.require_room(messages, limit)
        texts = [self._as_text(message, is_observed=is_observed) for message in messages]
        texts, tools = [*preamble, *texts], escaped(tools, self._any_control)
        text = self.render(
            listing.added_to(texts, tools, self.tokenizer) if listing else texts, tools
        )
        if listing:
            listing.check(text, tools)
        return self.encoder.encode(text, limit)

    def reasoning_after(self, prompt: Sequence[int]) -> Reasoning:
        """Returns whether `prompt` ends by opening a reasoning block, closing one, or neither."""
        ending = self.decode(prompt[-32:]).rstrip()
        if ending.endswith(self.markers.start):
            return Reasoning.OPEN
        # Where each message has a header, every prompt ends as reasoning does.
        closings = (self.markers.end, self.markers.skip or self.markers.end)
        is_closed = ending.endswith(closings) and not self.markers.answer
        return Reasoning.CLOSED if is_closed else Reasoning.ABSENT

    def _after_calls(
        self,
        message: Message,
        outputs: Sequence[str],
        tools: Sequence[Mapping[str, Any]],
        then: Sequence[Message],
    ) -> str:
        """Returns what the template writes after the calls in `message`, from its stop token on."""
        results = [_result(*pair) for pair in zip(message["tool_calls"], outputs, strict=True)]
        results += then
        with suppress(TaskError):  # it may take only one call, or none
            text = self.render([_QUESTION, message, *results], tools)
            if _REPLY in text:
                suffix = text.rpartition(_REPLY)[2]
                closing = self.render([_QUESTION, message], tools, opens_a_turn=False)
                end = len(commonprefix([suffix, closing.rpartition(_REPLY)[2]]))  # noqa: RUF071
                stop = self._any_end.search(suffix)
                if stop and not suffix[end : stop.start()].strip():  # it is not a result's
                    end = stop.start()
                return suffix[end:]
        return self._after_answer(results, tools)

    def _after_answer(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> str:
        """Returns what the template writes after an answer that `messages` follow."""
        suffix = self.render([_QUESTION, _ANSWER, *messages], tools).partition(_REPLY)[2]
        return suffix.lstrip() if self._any_end.match(suffix.lstrip()) else suffix

    def tool_results(
        self,
        results: Sequence[tuple[str, str]],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        after: int | None = None,
        ids: Sequence[str | None] = (),
        then: Sequence[Message] = (),
        limit: int | None = None,
    ) -> list[int]:
        """Returns the tokens between a turn's stop token and the next turn.

        They hold `results`, which are pairs of a tool's name and its output, for calls with `ids`.
        The output stays text even if it spells a special token. The real turn is left out of the
        rendering, because templates rewrite earlier reasoning. `after` is the turn's last token. If
        that does not end the turn as the template does, the result begins with the template's.
        `then` has any messages that follow the results. `limit` is as in `prompt`.
        """
        calls = zip_longest((name for name, _ in results), ids)
        message = calling((name, {"text": _REPLY}, own_id) for name, own_id in calls)
        outputs = [escaped(text, self._any_added) for _, text in results]
        message, tools = escaped(message, self._any_added), escaped(tools, self._any_control)
        suffix = self._after_calls(message, outputs, tools, escaped(then, self._any_added))
        # An end that only calls have, such as GLM's `<|observation|>`, says that results follow.
        is_closed = after is None or (
            after in self.stop_tokens and self.call_end == self.answer_end
        )
        return self._continuation(suffix, after, limit, is_closed=is_closed)

    def next_messages(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        *,
        after: int,
        limit: int | None = None,
    ) -> list[int]:
        """Does what `tool_results` does, for any messages that follow a turn without calls."""
        self.require_room(messages, limit)
        texts, tools = escaped(messages, self._any_added), escaped(tools, self._any_control)
        suffix = self._after_answer(texts, tools)
        if not suffix:
            raise TaskError("The model's chat template drops earlier turns. Use one that has them.")
        # Where a turn ends with the next one's header, as GLM's does, no other end can stand in.
        is_closed = after in self.stop_tokens and not self._ends_with_header
        return self._continuation(suffix, after, limit, is_closed=is_closed)

    def _continuation(
        self, suffix: str, after: int | None, limit: int | None, *, is_closed: bool
    ) -> list[int]:
        """Encodes the text after a turn, without the end that the turn has already."""
        if after in self.stop_tokens:
            suffix = suffix.removeprefix(self.answer_tail)
        # Encode with the stop token, or a tokenizer may treat the suffix as the start of a text.
        tokens = self.encoder.encode(suffix, limit)
        is_repeated = tokens[:1] == [after] or (is_closed and self._any_end.match(suffix))
        return tokens[1:] if is_repeated else tokens

    def require_tool_results(self) -> None:
        """Raises `TaskError` if the template does not render tool results."""
        tokens = self.tool_results([(TRIAL_NAME, "Result 7391")], [TRIAL_TOOL])
        if "Result 7391" not in self.decode(tokens):
            raise TaskError("The model's chat template drops tool results. Use one that has them.")
