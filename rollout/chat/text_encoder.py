"""Encodes text, in which added tokens may be escaped, at a cost that a token limit bounds."""

import json
import re
import uuid
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import Tokenizer

_ESCAPE = uuid.uuid4().hex
"""Splits the text of an added token, so that it is not matched. No text can guess it."""
_SHORT_CHARS = 65_536
_USUAL_CHARS_PER_TOKEN = 3
_PIECE_CHARS = 16_384
_TOKENS_PER_CUT = 16
"""More tokens than cutting a text in two can add."""


class TooLongError(Exception):
    """A text cannot fit its limit on tokens, and was not encoded."""


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern with one group, which matches the longest of `tokens`."""
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _split(found: re.Match[str]) -> str:
    """Some tokenizers add ordinary words, which are text already, and may be a role or a key."""
    token = found[0]
    return token if token.isalnum() else token[0] + _ESCAPE + token[1:]


def escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    """Returns a copy of a text, messages or tools, in which `tokens` will be encoded as text."""
    if isinstance(value, str):
        return tokens.sub(_split, value)
    if isinstance(value, Mapping):
        return {escaped(key, tokens): escaped(item, tokens) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item, tokens) for item in value]
    return value


class TextEncoder:
    """Turns text into a tokenizer's ids."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.added: dict[str, int] = tokenizer.get_added_vocab()
        self.any_added = any_of(self.added)
        # The episodes of a group ask for the same long text, one after another.
        self._count_once = lru_cache(4)(self._count)
        self._encode_long = lru_cache(4)(self._encode)

    @cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        """A copy of the tokenizer without added tokens, which encodes them as ordinary text.

        `split_special_tokens` is not enough: Qwen's `</tool_response>` is not marked special.
        """
        description = json.loads(self._tokenizer.backend_tokenizer.to_str())
        return Tokenizer.from_str(json.dumps(description | {"added_tokens": [], "padding": None}))

    def _encode(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        tokens: list[int] = []
        for index, piece in enumerate(self.any_added.split(text)):
            if index % 2:
                tokens.append(self.added[piece])
            else:
                tokens += self._plain_tokenizer.encode(
                    piece.replace(_ESCAPE, ""), add_special_tokens=False
                ).ids
        return tokens

    def _count(self, text: str, limit: int) -> None:
        text = text.replace(_ESCAPE, "")
        for start in range(0, len(text), _PIECE_CHARS):
            limit -= len(self._encode(text[start : start + _PIECE_CHARS])) - _TOKENS_PER_CUT
            if limit < 0:
                raise TooLongError

    def require_room(self, text: str, limit: int | None) -> None:
        """Raises `TooLongError` if `text` is long, and certain to have more than `limit` tokens.

        Encoding takes some 200 bytes a character, so it counts piece by piece, up to the limit.
        """
        if limit is not None and len(text) > max(_SHORT_CHARS, _USUAL_CHARS_PER_TOKEN * limit):
            self._count_once(text, limit)

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Returns the ids of `text`, which may exceed `limit` if `require_room` lets it pass."""
        self.require_room(text, limit)
        return list(self._encode_long(text)) if len(text) > _SHORT_CHARS else self._encode(text)
