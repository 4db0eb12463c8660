"""The model's chat template in tokens. Sampled ids are never tokenised again."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rollout.errors import TaskError
from rollout.prompts import Message

_SLOT = "@@specroll-slot@@"


def _as_set(ids: int | list[int] | None) -> set[int]:
    return {ids} if isinstance(ids, int) else set(ids or ())


class Chat:
    def __init__(self, model: str | Path, tool_definitions: Sequence[dict[str, Any]]) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(model)
        except (OSError, ValueError) as error:
            raise TaskError(f"Cannot load the tokenizer of {model}: {error}") from None
        if not self.tokenizer.chat_template:
            raise TaskError(f"{model} has no chat template. Use an instruction-tuned model.")
        config = AutoConfig.from_pretrained(model)
        self.vocab_size: int = config.vocab_size
        self.stop_tokens = _as_set(config.eos_token_id)
        with suppress(OSError):
            self.stop_tokens |= _as_set(GenerationConfig.from_pretrained(model).eos_token_id)
        self._tools = list(tool_definitions) or None

    def _render(self, messages: Sequence[Message]) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), tools=self._tools, add_generation_prompt=True, tokenize=False
            )
        except (TemplateError, TypeError) as error:
            raise TaskError(f"The model's chat template refuses these messages: {error}") from None
        return text

    def _encode(self, text: str, **options: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, **options))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        return self._encode(self._render(messages))

    def tool_results(self, results: Sequence[str], stop_token: int) -> list[int]:
        """What follows a turn that ended in `stop_token`, up to the start of the next one."""
        messages = [{"role": "user", "content": "-"}, {"role": "assistant", "content": _SLOT}]
        messages += [{"role": "tool", "content": _SLOT}] * len(results)
        glue = self._render(messages).split(_SLOT)[1:]
        if len(glue) != len(results) + 1:
            raise TaskError("The model's chat template drops tool results. Use one that has them.")
        tokens = self._encode(glue[0].removeprefix(self.decode([stop_token])))
        for result, after in zip(results, glue[1:], strict=True):
            tokens += self._encode(result, split_special_tokens=True) + self._encode(after)
        return tokens
