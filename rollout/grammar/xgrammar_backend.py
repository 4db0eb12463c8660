"""Writes grammar nodes as structural tags, and matches them as SGLang's xgrammar backend does."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import xgrammar
from xgrammar.structural_tag import AnyTextFormat

from rollout.errors import TaskError
from rollout.grammar.nodes import Form, FreeText, Json, Maybe, OneOf, Regex, Repeated, Until

_CACHE_BYTES = 512 * 2**20


def _text(excludes: Sequence[str], max_chars: int | None = None) -> dict[str, Any]:
    text: dict[str, Any] = {"type": "any_text", "excludes": list(excludes)}
    if max_chars:
        if "max_chars" not in AnyTextFormat.model_fields:
            raise TaskError("This xgrammar cannot limit reasoning. Unset max_reasoning_chars.")
        text["max_chars"] = max_chars
    return text


def _format(form: Form) -> dict[str, Any]:
    match form:
        case str():
            return {"type": "const_string", "value": form}
        case tuple():
            return {"type": "sequence", "elements": list(map(_format, form))}
        case Until(end, excludes, max_chars):
            return {"type": "tag", "begin": "", "content": _text(excludes, max_chars), "end": end}
        case FreeText(excludes, trigger, then):
            if then is None:
                return _text(excludes)
            rules = [[trigger, _format(then)]]
            return {"type": "dispatch", "rules": rules, "loop": False, "excludes": list(excludes)}
        case Json(schema):
            grammar = xgrammar.Grammar.from_json_schema(json.dumps(schema), any_whitespace=False)
            return {"type": "grammar", "grammar": str(grammar)}
        case Regex(pattern):
            return {"type": "regex", "pattern": pattern}
        case OneOf(options):
            return {"type": "or", "elements": list(map(_format, options))}
        case Maybe(inner):
            return {"type": "optional", "content": _format(inner)}
        case Repeated(inner):
            return {"type": "star", "content": _format(inner)}


class _Matcher:
    """The `Matcher` protocol, implemented with xgrammar."""

    def __init__(self, compiled: Any, vocab_size: int) -> None:
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._tensor = xgrammar.allocate_token_bitmask(1, vocab_size)
        self._array = self._tensor.numpy()
        self._accepted = 0

    def mask(self) -> bytes:
        self._matcher.fill_next_token_bitmask(self._tensor)
        return bytes(self._array.data)

    def accept(self, token: int) -> bool:
        accepted = bool(self._matcher.accept_token(token))
        self._accepted += accepted
        return accepted

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        before = self._accepted
        yield
        self._matcher.rollback(self._accepted - before)
        self._accepted = before


class XGrammar:
    """Writes and compiles xgrammar structural tags for one tokenizer and its stop tokens."""

    def __init__(self, tokenizer: Any, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        self._vocab_size = vocab_size
        vocabulary = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=vocab_size, stop_token_ids=list(stop_tokens)
        )
        self._compiler = xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=_CACHE_BYTES)

    def write(self, form: Form) -> str:
        return json.dumps({"type": "structural_tag", "format": _format(form)})

    def matcher(self, grammar: str) -> _Matcher:
        return _Matcher(self._compiler.compile_structural_tag(grammar), self._vocab_size)
