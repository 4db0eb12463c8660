"""Writes grammar nodes in xgrammar's EBNF, in the shape for which it computes masks quickly.

xgrammar precomputes the tokens that stay inside a rule and the rules that it calls. All others are
tried at every step. So within a lexeme each rule ends by calling the rest, and never returns early.
"""

import json

from rollout.grammar.nodes import Chars, Form, Lexeme, Maybe, OneOf, Repeated, Rule, Rules
from rollout.grammar.schema.strings import ANY, Ranges, class_members, without

_MAX_UNROLLED = 128  # each takes a pass over the vocabulary to compile


def _character(code: int) -> str:
    if code < 128 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def _aligned(low: int, high: int) -> list[tuple[int, int]]:
    """Splits a range into products of ranges of UTF-8 bytes, which xgrammar gets right."""
    cuts = [0x7F, 0x7FF, 0xFFFF]
    for tail in (0x3F, 0xFFF, 0x3FFFF):
        if high <= 0x7F or low | tail == high | tail:
            continue
        if low & tail:
            cuts.append(low | tail)
        if high & tail != tail:
            cuts.append((high & ~tail) - 1)
    cut = next((cut for cut in cuts if low <= cut < high), None)
    return [(low, high)] if cut is None else _aligned(low, cut) + _aligned(cut + 1, high)


def _class(ranges: Ranges) -> str:
    others = without(ANY, ranges)
    if others and others[-1][1] < 0x80:
        return f"[^{class_members(others, _character)}]"
    aligned = [part for pair in ranges for part in _aligned(*pair)]
    return f"[{class_members(aligned, _character)}]"


def _size(form: Form) -> int:
    """Returns about how many characters a regular form has, with its counts written out."""
    match form:
        case tuple():
            return sum(map(_size, form))
        case OneOf(options):
            return sum(map(_size, options))
        case Maybe(inner):
            return _size(inner)
        case Repeated(inner, least, most):
            return _size(inner) * (most or least + 1)
    return 1


class _Writer:
    def __init__(self) -> None:
        self.rules: dict[str, str] = {}
        self._known: dict[Form, str] = {}

    def _named(self, body: str) -> str:
        return body if body in self.rules else self._define(body)

    def _define(self, body: str = "") -> str:
        name = f"w{len(self.rules)}"
        self.rules[name] = body
        return name

    def _shared(self, form: Form) -> str:
        if form not in self._known:
            body = self._before(form.form, '""') if isinstance(form, Lexeme) else self.write(form)
            self._known[form] = self._define(body)
        return self._known[form]

    def _long(self, form: Repeated, rest: str) -> str:
        """Writes a large count, loosened unless xgrammar can count it as plain characters."""
        match form.form:
            case Chars(_, None):
                return f"{self.write(form)} {rest}"
            case Chars(ranges, escapes) if form.most and escapes:  # each run between escapes
                run, escape = Repeated(Chars(ranges), 0, form.most), self._shared(escapes)
                loop = self._define()
                self.rules[loop] = f"{self.write(run)} ({rest} | {escape} {loop})"
                return loop
        return self._before(Repeated(form.form, min(form.least, 1)), rest)

    def _before(self, form: Form, rest: str) -> str:
        """Returns alternatives that match a regular `form`, and then the sequence `rest`."""
        match form:
            case tuple():
                for part in reversed([part for part in form if part != ""]):
                    rest = self._sequence(part, rest)
                return rest
            case Chars(ranges, escapes) if escapes:
                rest = self._named(rest)
                return f"{self.write(Chars(ranges))} {rest} | {self._shared(escapes)} {rest}"
            case OneOf(options):
                rest = self._named(rest)
                return " | ".join(self._before(option, rest) for option in options)
            case Maybe(inner):
                rest = self._named(rest)
                return f"{rest} | {self._before(inner, rest)}"
            case Repeated(_, least, most) if (most or least) > 1 and _size(form) > _MAX_UNROLLED:
                return self._long(form, rest)
            case Repeated(inner, least, most):
                state = self._define(rest)
                if most is None:
                    self.rules[state] += f" | {self._before(inner, state)}"
                for _ in range((most or least) - least):
                    state = self._define(f"{rest} | {self._before(inner, state)}")
                for _ in range(least):
                    state = self._define(self._before(inner, state))
                return state
        return f"{self.write(form)} {rest}"

    def _sequence(self, form: Form, rest: str) -> str:
        written = self._before(form, rest)
        return written if isinstance(form, str) else self._named(written)

    def write(self, form: Form) -> str:
        match form:
            case str():
                return json.dumps(form, ensure_ascii=False)
            case tuple():
                return " ".join(self.write(part) for part in form if part != "") or '""'
            case Chars(ranges):
                return _class(ranges)
            case Lexeme():
                return self._shared(form)
            case Rule(name):
                return name
            case OneOf(options):
                return f"({' | '.join(map(self.write, options))})"
            case Maybe(inner):
                return f"({self.write(inner)})?"
            case Repeated(inner):
                return f"({self.write(inner)}){form.count}"
        raise TypeError(form)


def ebnf(grammar: Rules) -> str:
    """Returns the text of a grammar."""
    writer = _Writer()
    rules = {n: writer.write(body) for n, body in {"root": grammar.root, **grammar.rules}.items()}
    return "\n".join(f"{name} ::= {body}" for name, body in (rules | writer.rules).items())
