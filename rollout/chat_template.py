"""Applies the model's chat template and returns token ids.

Only prompts and tool results are encoded. Sampled ids are never tokenised again.
"""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from draft.model_names import split_revision
from rollout.errors import TaskError
from rollout.prompts import Message

THINK_START, THINK_END = "<think>", "</think>"

# These markers are random, so that no tool's output can contain them.
_REPLY = uuid.uuid4().hex  # stands in for the assistant's turn
_ESCAPE = uuid.uuid4().hex  # splits the text of an added token, so that it is not matched


class Reasoning(Enum):
    """The state of the model's `<think>` block at the end of a prompt."""

    OPEN = "open"
    CLOSED = "closed"
    ABSENT = "absent"


def _as_set(ids: int | list[int] | None) -> set[int]:
    return {ids} if isinstance(ids, int) else set(ids or ())


class ChatTemplate:
    """A model's tokenizer, chat template and stop tokens."""

    def __init__(self, model: str | Path, options: Mapping[str, Any] | None = None) -> None:
        name, revision = split_revision(str(model))
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, revision=revision)
        except (OSError, ValueError) as error:
            raise TaskError(f"Cannot load the tokenizer of {model}: {error}") from None
        if not self.tokenizer.is_fast:
            raise TaskError(f"{model} has no tokenizer.json, which grammars need. Convert it.")
        if not self.tokenizer.chat_template:
            raise TaskError(f"{model} has no chat template. Use an instruction-tuned model.")
        config = AutoConfig.from_pretrained(name, revision=revision).get_text_config()
        self.vocab_size: int = config.vocab_size
        stops = _as_set(config.eos_token_id)
        with suppress(OSError):
            generation = GenerationConfig.from_pretrained(name, revision=revision or "main")
            stops |= _as_set(generation.eos_token_id)
        self.grammar_stops = tuple(sorted(stops or _as_set(self.tokenizer.eos_token_id)))
        """The tokens that end a grammar in SGLang."""
        self.stop_tokens = stops | _as_set(self.tokenizer.eos_token_id)
        self._options = dict(options or {})
        self._added = {t: i for t, i in self.tokenizer.get_added_vocab().items() if t.strip()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._any_added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        stop_texts = (re.escape(self.decode([token])) for token in self.stop_tokens)
        self._leading_stop = re.compile(rf"^\s*({'|'.join(stop_texts)})")

    def _render(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> str:
        options = {"tools": list(tools) or None, "add_generation_prompt": True, "tokenize": False}
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), **self._options | options
            )
        except (TemplateError, TypeError) as error:
            raise TaskError(f"The model's chat template refuses these messages: {error}") from None
        return text

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False))

    def text_of_turn(self, tokens: Sequence[int], *, is_finished: bool) -> str:
        """Decodes a turn, without the stop token or other special token that finished it."""
        last = self.tokenizer.backend_tokenizer.decode(tokens[-1:], skip_special_tokens=True)
        is_marker = is_finished and (tokens[-1] in self.stop_tokens or not last)
        return self.decode(tokens[:-1] if is_marker else tokens)

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = ()
    ) -> list[int]:
        """Returns the tokens of `messages`, followed by the generation prompt."""
        return self.encode(self._render(messages, tools))

    def reasoning_after(self, prompt: Sequence[int]) -> Reasoning:
        """Returns whether `prompt` ends by opening a reasoning block, closing one, or neither."""
        ending = self.decode(prompt[-16:]).rstrip()
        if ending.endswith(THINK_START):
            return Reasoning.OPEN
        return Reasoning.CLOSED if ending.endswith(THINK_END) else Reasoning.ABSENT

    @cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        """A copy of the tokenizer without added tokens, which encodes them as ordinary text.

        `split_special_tokens` is not enough: Qwen's `</tool_response>` is not marked special.
        """
        description = json.loads(self.tokenizer.backend_tokenizer.to_str())
        return Tokenizer.from_str(json.dumps(description | {"added_tokens": [], "padding": None}))

    def _encode_escaped(self, text: str) -> list[int]:
        """Encodes `text`, treating each added token that contains `_ESCAPE` as ordinary text."""
        tokens: list[int] = []
        for index, piece in enumerate(self._any_added.split(text)):
            if index % 2:
                tokens.append(self._added[piece])
            else:
                tokens += self._plain_tokenizer.encode(
                    piece.replace(_ESCAPE, ""), add_special_tokens=False
                ).ids
        return tokens

    def tool_results(
        self,
        results: Sequence[tuple[str, str]],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        after: int | None = None,
    ) -> list[int]:
        """Returns the tokens between a turn's stop token and the next turn.

        They hold `results`, which are pairs of a tool's name and its output. The output stays text
        even if it spells a special token. The real turn is left out of the rendering, because
        templates rewrite earlier reasoning. `after` is the turn's last token. If that is no stop
        token of the model's, the result begins with the one that the template has.
        """
        messages = [{"role": "user", "content": "-"}, {"role": "assistant", "content": _REPLY}]
        for name, result in results:
            escaped = self._any_added.sub(
                lambda found: found[0][0] + _ESCAPE + found[0][1:], result
            )
            messages.append({"role": "tool", "name": name, "content": escaped})
        suffix = self._render(messages, tools).partition(_REPLY)[2]
        stop = self._leading_stop.match(suffix)
        # Encode with the stop token, or a tokenizer may treat the suffix as the start of a text.
        suffix = suffix[stop.start(1) :] if stop else suffix
        tokens = self._encode_escaped(suffix) if _ESCAPE in suffix else self.encode(suffix)
        is_closed = after is None or after in self.stop_tokens
        return tokens[1:] if (stop and is_closed) or tokens[:1] == [after] else tokens

    def require_tool_results(self) -> None:
        """Raises `TaskError` if the template does not render tool results."""
        if "7391" not in self.decode(self.tool_results([("tool", "7391")])):
            raise TaskError("The model's chat template drops tool results. Use one that has them.")
