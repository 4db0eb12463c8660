"""Writes grammar nodes as Lark grammars, and matches them as SGLang's llguidance backend does."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, grammar_from
from llguidance.hf import from_tokenizer

from rollout.grammar.nodes import Form, FreeText, Json, Maybe, OneOf, Regex, Repeated, Until

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class _Lark:
    """Translates grammar nodes to Lark expressions, and collects the rules that those refer to."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self.rules: list[str] = []

    def _define(self, prefix: str, body: str, option: str = "") -> str:
        name = f"{prefix}{len(self.rules)}"
        self.rules.append(f"{name}{option}: {body}")
        return name

    def _literal(self, text: str) -> str:
        """Returns the expression that matches exactly `text`.

        To llguidance a special token has no text, so it must be named by its id.
        """
        pieces = filter(None, re.split(r"(<[^<>\s]+>)", text))
        marked = "".join(f"\0{piece}\0" if piece in self._special else piece for piece in pieces)
        return " ".join(
            f"<[{self._special[piece]}]>" if piece in self._special else json.dumps(piece)
            for piece in filter(None, marked.split("\0"))
        )

    def _text(self, excludes: Sequence[str], max_chars: int | None = None) -> str:
        body = f"/(?s:.{{0,{max_chars}}})/" if max_chars else "/(?s:.*)/"
        if excludes:
            banned = " | ".join(map(json.dumps, excludes))
            body += f" & ~(/(?s:.*)/ ({banned}) /(?s:.*)/)"
        return self._define("TEXT", body)

    def _until(self, end: str, excludes: Sequence[str], max_chars: int | None = None) -> str:
        text = self._text([*excludes, end], max_chars)
        if end in self._special:
            return f"{text} {self._literal(end)}"
        return self._define("until", f"{text} {json.dumps(end)}", "[lazy]")

    def expression(self, form: Form) -> str:
        match form:
            case str():
                return self._literal(form)
            case tuple():
                return " ".join(map(self.expression, form))
            case Until(end, excludes, max_chars):
                return self._until(end, excludes, max_chars)
            case FreeText(excludes, trigger, then):
                if then is None:
                    return self._text(excludes)
                plain = self._text([*excludes, trigger])
                return f"({plain} | {self._until(trigger, excludes)} {self.expression(then)})"
            case Json(schema):
                return self._define(
                    "json", f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"
                )
            case Regex(pattern):
                bare = pattern.removeprefix("^").removesuffix("$")
                escaped = re.sub(r"(\\.)|/", lambda found: found[1] or r"\/", bare)
                return f"/{escaped}/"
            case OneOf(options):
                return f"({' | '.join(map(self.expression, options))})"
            case Maybe(inner):
                return f"({self.expression(inner)})?"
            case Repeated(inner):
                return f"({self.expression(inner)})*"


class _Matcher:
    """The `Matcher` protocol, implemented with llguidance."""

    def __init__(self, matcher: LLMatcher, mask_bytes: int) -> None:
        self._matcher = matcher
        self._mask_bytes = mask_bytes

    def mask(self) -> bytes:
        return self._matcher.compute_bitmask()[: self._mask_bytes]

    def accept(self, token: int) -> bool:
        # Consuming a token that is not allowed would leave the matcher in a permanent error state.
        return self._matcher.try_consume_tokens([token]) == 1

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        before = self._matcher.deep_copy()
        yield
        self._matcher = before


class LlGuidance:
    """Writes and compiles llguidance grammars for one tokenizer and its stop tokens."""

    def __init__(self, tokenizer: Any, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        # Only newer llguidance versions take a list, and only engines with those use several.
        stops = list(stop_tokens) if len(stop_tokens) > 1 else stop_tokens[0]
        self._tokenizer = from_tokenizer(tokenizer, vocab_size, stops)
        self._mask_bytes = -(-vocab_size // 32) * 4
        self._special = {
            text: token
            for text, token in tokenizer.get_added_vocab().items()
            if self._tokenizer.is_special_token(token)
        }
        self._compiled = lru_cache(256)(self._compile)

    def write(self, form: Form) -> str:
        lark = _Lark(self._special)
        start = lark.expression(form)
        return "\n".join(["%llguidance {}", f"start: {start}", *lark.rules])

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar_from("ebnf", grammar), log_level=0)
        if matcher.is_error():
            raise RuntimeError(matcher.get_error())
        return matcher

    def matcher(self, grammar: str) -> _Matcher:
        return _Matcher(self._compiled(grammar).deep_copy(), self._mask_bytes)
