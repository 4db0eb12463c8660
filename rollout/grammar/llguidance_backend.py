"""Writes grammar nodes as Lark grammars, and matches them as SGLang's llguidance backend does."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, grammar_from
from llguidance.hf import from_tokenizer

from rollout.grammar.cursor import mask_bytes
from rollout.grammar.nodes import (
    Chars,
    Form,
    FreeText,
    Lexeme,
    Maybe,
    OneOf,
    Repeated,
    Rule,
    Rules,
    Token,
    Until,
)
from rollout.grammar.schema.strings import class_members

_EXACT_CHARS = 1024
_CHUNK_CHARS = 256


def _character(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


def _regex(form: Form) -> str:
    """Returns the regular expression of a node inside a `Lexeme`."""
    match form:
        case str():
            return "".join(_character(ord(char)) for char in form)
        case tuple():
            return "".join(map(_regex, form))
        case Chars(ranges, escapes) if escapes:
            return _regex(OneOf((Chars(ranges), escapes)))
        case Chars(ranges):
            return f"[{class_members(ranges, _character)}]"
        case OneOf(options):
            return f"({'|'.join(map(_regex, options))})"
        case Maybe(inner):
            return f"({_regex(inner)})?"
        case Repeated(inner):
            return f"({_regex(inner)}){form.count}"
    raise TypeError(form)


class _Lark:
    """Translates grammar nodes to Lark expressions, and collects the rules that those refer to."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._names: dict[tuple[str, str], str] = {}
        self._scope = 0
        self._is_in_rules = False
        self.rules: list[str] = []

    def _define(self, prefix: str, body: str, option: str = "") -> str:
        if (body, option) not in self._names:
            self._names[body, option] = name = f"{prefix}{len(self.rules)}"
            self.rules.append(f"{name}{option}: {body}")
        return self._names[body, option]

    def _pieces(self, text: str) -> list[str]:
        """Splits `text` so that the pieces at odd indices are special tokens."""
        found = sorted((token for token in self._special if token in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]

    def _literal(self, text: str) -> str:
        """Returns the expression that matches exactly `text`.

        To llguidance a special token has no text, so it must be named by its id.
        """
        return " ".join(
            f"<[{self._special[piece]}]>" if index % 2 else json.dumps(piece, ensure_ascii=False)
            for index, piece in enumerate(self._pieces(text))
            if piece
        )

    def _text(self, excludes: Sequence[str], pattern: str = ".*") -> str:
        body = f"/(?s:{pattern})/"
        if excludes:
            banned = " | ".join(json.dumps(one, ensure_ascii=False) for one in excludes)
            body += f" & ~(/(?s:.*)/ ({banned}) /(?s:.*)/)"
        return self._define("TEXT", body)

    def _ending(self, end: str, text: str) -> str:
        """Returns the expression for the lexeme `text`, up to and including the first `end`."""
        before, *special = self._pieces(end)
        joined = f"{text} {json.dumps(before, ensure_ascii=False)}" if before else text
        if special:
            return f"{self._define('TEXT', joined)} {self._literal(''.join(special))}"
        return self._define("until", joined, "[lazy]")

    def _until(self, end: str, excludes: Sequence[str], max_chars: int | None = None) -> str:
        if not max_chars or max_chars <= _EXACT_CHARS:
            pattern = f".{{0,{max_chars}}}" if max_chars else ".*"
            return self._ending(end, self._text([*excludes, end], pattern))
        # A lexer state for each character would soon be too many, so the parser counts chunks.
        # They exclude nothing but special tokens, since that too takes states.
        whole, shorter, option = f".{{{_CHUNK_CHARS}}}", f".{{0,{_CHUNK_CHARS - 1}}}", ""
        spelled = self._pieces(end)[0]
        if spelled:  # a chunk runs on a little, so as not to cut that in two
            inside = _regex("".join(sorted(set(spelled))))
            shorter += f"[{inside}]*"
            whole, option = f".{{{_CHUNK_CHARS - 1}}}[{inside}]*[^{inside}]", "[lazy]"
        chunk = self._define("chunk", self._text((), whole), option)
        count, rest = divmod(max_chars, _CHUNK_CHARS)
        early = self._ending(end, self._text((), shorter))
        late = self._ending(end, self._text((), f".{{0,{rest}}}"))
        return f"({chunk}{{0,{count - 1}}} {early} | {chunk}{{{count},{count}}} {late})"

    def _terminal(self, form: Form) -> str:
        """Returns the inside of a `Lexeme`, from named parts, so that a repeated one counts once.

        llguidance limits the size of a lexer, and the keys of an open object repeat many parts.
        """
        match form:
            case tuple():
                return " ".join(self._terminal(part) for part in form if part != "")
            case OneOf(options):
                return f"({' | '.join(map(self._terminal, options))})"
            case Maybe(inner):
                return f"({self._terminal(inner)})?"
        return self._define("WORD", f"/{_regex(form)}/")

    def expression(self, form: Form) -> str:
        match form:
            case str():
                return self._literal(form)
            case tuple():
                return " ".join(map(self.expression, form))
            case Token(token):
                return f"<[{token}]>"
            case Until(end) if self._is_in_rules:
                # A lazy lexeme that matched `end` alone would hide any other option that starts so.
                return f"({self._literal(end)} | {self._ending(end, self._text([end], '.+'))})"
            case Until(end, excludes, max_chars):
                return self._until(end, excludes, max_chars)
            case FreeText(excludes, trigger, then):
                if then is None:
                    return self._text(excludes)
                plain = self._text([*excludes, trigger])
                return f"({plain} | {self._until(trigger, excludes)} {self.expression(then)})"
            case Lexeme(inner):
                return self._define("WORD", self._terminal(inner))
            case Rule(name):
                return f"s{self._scope}{name}"
            case Rules(root, rules):
                self._scope, self._is_in_rules = self._scope + 1, True
                for name, body in rules.items():
                    line = f"{self.expression(Rule(name))}: {self.expression(body)}"
                    self.rules.append(line)
                whole, self._is_in_rules = self.expression(root), False
                return f"({whole})"
            case OneOf(options):
                return f"({' | '.join(map(self.expression, options))})"
            case Maybe(inner):
                return f"({self.expression(inner)})?"
            case Repeated(inner):
                return f"({self.expression(inner)}){form.count}"
        return self.expression(Lexeme(form))


class _Matcher:
    """The `Matcher` protocol, implemented with llguidance."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def mask(self) -> bytes:
        return self._matcher.compute_bitmask()[: self._size]

    def accept(self, token: int) -> bool:
        # Consuming a token that is not allowed would leave the matcher in a permanent error state.
        return self._matcher.try_consume_tokens([token]) == 1


class LlGuidance:
    """Writes and compiles llguidance grammars for one tokenizer and its stop tokens."""

    def __init__(self, tokenizer: Any, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        # Only newer llguidance versions take a list, and only engines with those use several.
        stops = list(stop_tokens) if len(stop_tokens) > 1 else stop_tokens[0]
        self._tokenizer = from_tokenizer(tokenizer, vocab_size, stops)
        self._mask_bytes = mask_bytes(vocab_size)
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
