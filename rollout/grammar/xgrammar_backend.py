"""Writes grammar nodes as structural tags, and matches them as SGLang's xgrammar backend does."""

import json
from collections.abc import Sequence
from typing import Any

import xgrammar
from xgrammar.structural_tag import AnyTextFormat

from rollout.errors import TaskError
from rollout.grammar.ebnf import ebnf
from rollout.grammar.nodes import Form, FreeText, Maybe, OneOf, Repeated, Token, Until

_CACHE_BYTES = 512 * 2**20


def _text(excludes: Sequence[str], max_chars: int | None = None) -> dict[str, Any]:
    text: dict[str, Any] = {"type": "any_text", "excludes": list(excludes)}
    if max_chars:
        if "max_chars" not in AnyTextFormat.model_fields:
            raise TaskError("This xgrammar cannot limit reasoning. Unset max_reasoning_chars.")
        text["max_chars"] = max_chars
    return text


def _is_ebnf(form: Form) -> bool:
    match form:
        case tuple(parts) | OneOf(parts):
            return all(map(_is_ebnf, parts))
        case Maybe(inner) | Repeated(inner):
            return _is_ebnf(inner)
    return not isinstance(form, Token | Until | FreeText)


def _format(form: Form) -> dict[str, Any]:
    match form:
        case str():
            return {"type": "const_string", "value": form}
        case _ if _is_ebnf(form):  # as one grammar, since tools have most of their rules in common
            return {"type": "grammar", "grammar": ebnf(form)}
        case tuple():
            return {"type": "sequence", "elements": [_format(one) for one in form if one != ""]}
        case Token(token):
            return {"type": "token", "token": token}
        case Until(end, excludes, max_chars):
            return {"type": "tag", "begin": "", "content": _text(excludes, max_chars), "end": end}
        case FreeText(excludes, trigger, then):
            if then is None:
                return _text(excludes)
            rules = [[trigger, _format(then)]]
            return {"type": "dispatch", "rules": rules, "loop": False, "excludes": list(excludes)}
        case OneOf(options):
            return {"type": "or", "elements": list(map(_format, options))}
        case Maybe(inner):
            return {"type": "optional", "content": _format(inner)}
        case Repeated(inner, 0, None):
            return {"type": "star", "content": _format(inner)}
    raise TypeError(form)


def _structural_tag(form: Form) -> str:
    return json.dumps({"type": "structural_tag", "format": _format(form)})


def matches(form: Form, text: str) -> bool:
    """Returns whether `form` allows just this text. It needs no tokenizer."""
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
    compiled = compiler.compile_structural_tag(_structural_tag(form))
    matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
    return bool(matcher.accept_string(text) and matcher.is_terminated())


class _Matcher:
    """The `Matcher` protocol, implemented with xgrammar."""

    def __init__(self, compiled: Any, vocab_size: int) -> None:
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._tensor = xgrammar.allocate_token_bitmask(1, vocab_size)
        self._array = self._tensor.numpy()

    def mask(self) -> bytes:
        self._matcher.fill_next_token_bitmask(self._tensor)
        return bytes(self._array.data)

    def accept(self, token: int) -> bool:
        return bool(self._matcher.accept_token(token))


class XGrammar:
    """Writes and compiles xgrammar structural tags for one tokenizer and its stop tokens."""

    def __init__(self, tokenizer: Any, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        self._vocab_size = vocab_size
        vocabulary = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=vocab_size, stop_token_ids=list(stop_tokens)
        )
        self._compiler = xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=_CACHE_BYTES)

    def write(self, form: Form) -> str:
        return _structural_tag(form)

    def matcher(self, grammar: str) -> _Matcher:
        return _Matcher(self._compiler.compile_structural_tag(grammar), self._vocab_size)
