"""Has a chat template write messages, after putting them into the shape that it reads."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

from jinja2 import TemplateError

from rollout.data.prompts import Message, with_arguments
from rollout.errors import TaskError

_TRIAL_TYPES = {"count": "integer", "flag": "boolean", "options": "object", "text": "string"}
TRIAL_NAME = "trial_7391"
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": TRIAL_NAME,
        "description": "Stands in for a tool.",
        "parameters": {
            "type": "object",
            "properties": {n: {"type": kind, "description": n} for n, kind in _TRIAL_TYPES.items()},
            "required": ["text"],
        },
    },
}
QUESTION, THOUGHT, ANSWER = "Question 7391", "Thought 7391", "Answer 7391"
ASKING = {"role": "user", "content": QUESTION}
THINKING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
"""A message's reasoning, under each key that templates read."""


def call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's templates demand nine characters


def calling(calls: Iterable[tuple[str, Any, str | None]]) -> dict[str, Any]:
    """Returns the assistant's message for calls, each with its name, arguments and any id."""
    listed = [
        {
            "id": own_id or call_id(number),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for number, (name, arguments, own_id) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def _as_json(arguments: Any) -> Any:
    is_object = isinstance(arguments, Mapping)
    return json.dumps(arguments, ensure_ascii=False) if is_object else arguments


def _restyled(message: Message, no_content: bool, as_text: bool) -> Message:
    """Some templates write calls only if the content is None, or need arguments as JSON text."""
    calls = message["tool_calls"]
    if as_text:
        calls = [with_arguments(call, _as_json) for call in calls]
    content = message["content"] or (None if no_content else "")
    return {**message, "content": content, "tool_calls": calls}


def _in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"] or ""}]}


class Renderer:
    """A tokenizer's chat template, with the user's `options` for it."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.source = str(options.get("chat_template") or tokenizer.chat_template or "")

    def _apply(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        if not self.source:
            raise TaskError(
                f"{self.tokenizer.name_or_path} has no chat template. Use an instruction-tuned "
                "model, or give a template as `chat_template` in rollout.chat_template_kwargs."
            )
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), **{**self.options, **options, "tokenize": False}
            )
        except (TemplateError, TypeError) as error:
            raise TaskError(f"The model's chat template refuses these messages: {error}") from None
        return text

    def _shows(self, message: Message) -> bool:
        with suppress(TaskError):
            return QUESTION in self._apply([message], {})
        return False

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates drop any content that is not a list of parts."""
        return not self._shows(ASKING) and self._shows(_in_parts(ASKING))

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """The arguments of `_restyled` under which the template writes a call properly."""
        call = calling([(TRIAL_NAME, {"text": "7391"}, None)])
        for style in product((False, True), (False, True)):
            with suppress(TaskError):
                text = self._apply([ASKING, _restyled(call, *style)], {"tools": [TRIAL_TOOL]})
                written = text.rpartition(QUESTION)[2].rpartition(TRIAL_NAME)[2]
                if "7391" in written and "{'text'" not in written:
                    return style
        return False, False

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        *,
        opens_a_turn: bool = True,
    ) -> str:
        """Returns the template's text. Raises `TaskError` if it refuses the messages."""
        messages = [
            _restyled(one, *self._call_style) if one.get("tool_calls") else one for one in messages
        ]
        options = {"tools": list(tools) or None, "add_generation_prompt": opens_a_turn}
        return self._apply(
            list(map(_in_parts, messages)) if self._needs_parts else messages, options
        )

    def written(self, reply: Message) -> tuple[str, bool]:
        """Returns what the template writes for a reply, and whether that continues its prompt."""
        prompt = self.render([ASKING], [TRIAL_TOOL]).rpartition(QUESTION)[2]
        whole = self.render([ASKING, reply], [TRIAL_TOOL], opens_a_turn=False)
        whole = whole.rpartition(QUESTION)[2]
        return whole.removeprefix(prompt), whole.startswith(prompt)
