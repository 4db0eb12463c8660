"""Writes grammar nodes in xgrammar's EBNF, in the shape for which it computes masks quickly.

xgrammar precomputes the tokens that stay inside a rule and the rules that it calls. All others are
tried at every step. So within a lexeme each rule ends by calling the rest, and never returns early.
"""

import json

from rollout.grammar.nodes import Chars, Form, Lexeme, Maybe, OneOf, Repeated, Rule, Rules, Until
from rollout.grammar.schema.strings import ANY, Ranges, class_members, ranges_of, without

_MAX_UNROLLED = 128  # each takes a pass over the vocabulary to compile
_LETTERS = ((ord("a"), ord("z")),)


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


def _some_letters(ranges: Ranges) -> Ranges:
    """Returns the small letters in `ranges`, unless it has them all."""
    missing = without(_LETTERS, ranges)
    return without(_LETTERS, missing) if missing else ()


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
        self._names: dict[str, str] = {}
        self._written: dict[tuple[Form, str], str] = {}
        self._scopes: dict[int, str] = {}
        self._scope = ""

    def _named(self, body: str) -> str:
        if body not in self.rules and body not in self._names:
            self._names[body] = self._define(body)
        return self._names.get(body, body)

    def _define(self, body: str = "") -> str:
        name = f"w{len(self.rules)}"
        self.rules[name] = body
        return name

    def _shared(self, form: Form) -> str:
        if form not in self._known:
            match form:
                case Lexeme(inner):
                    body = self._before(inner, '""')
                case Until(end):
                    body = self._until(end)
                case _:
                    body = self.write(form)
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
        if (form, rest) not in self._written:  # a copy of a rule takes a pass over the vocabulary
            self._written[form, rest] = self._alternatives(form, rest)
        return self._written[form, rest]

    def _alternatives(self, form: Form, rest: str) -> str:
        match form:
            case tuple():
                for part in reversed([part for part in form if part != ""]):
                    rest = self._sequence(part, rest)
                return rest
            case Chars(ranges, escapes) if escapes:
                rest = self._named(rest)
                return f"{self._before(Chars(ranges), rest)} | {self._shared(escapes)} {rest}"
            case Chars(ranges) if (letters := _some_letters(ranges)) and ranges[-1][1] > 0x7F:
                # The wide part is then one rule for all the keys that an object leaves out.
                parts = (Chars(letters), Chars(without(ranges, _LETTERS)))
                return " | ".join(self._sequence(part, rest) for part in parts)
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

    def _until(self, end: str) -> str:
        """Writes text up to the first `end`, with a rule for each matched length of it."""
        states = [*(self._define() for _ in end), '""']
        for matched, state in enumerate(states[:-1]):
            moves = {}
            for char in sorted(set(end)):
                seen = end[:matched] + char
                if length := max(n for n in range(len(seen) + 1) if seen.endswith(end[:n])):
                    moves[char] = states[length]
            options = [f"{self.write(char)} {following}" for char, following in moves.items()]
            others = f"{_class(without(ANY, ranges_of(moves)))} {states[0]}"
            self.rules[state] = " | ".join([others, *options])
        return states[0]

    def _scoped(self, grammar: Rules) -> str:
        if id(grammar) not in self._scopes:
            outer, self._scope = self._scope, f"s{len(self._scopes)}"
            self._scopes[id(grammar)] = f"{self._scope}root"
            for name, body in {"root": grammar.root, **grammar.rules}.items():
                self.rules[self._scope + name] = self.write(body)
            self._scope = outer
        return self._scopes[id(grammar)]

    def write(self, form: Form) -> str:
        match form:
            case str():
                return json.dumps(form, ensure_ascii=False)
            case tuple():
                return " ".join(self.write(part) for part in form if part != "") or '""'
            case Chars(ranges):
                return _class(ranges)
            case Lexeme() | Until():
                return self._shared(form)
            case Rule(name):
                return self._scope + name
            case Rules():
                return self._scoped(form)
            case OneOf(options):
                return f"({' | '.join(map(self.write, options))})"
            case Maybe(inner):
                return f"({self.write(inner)})?"
            case Repeated(inner):
                return f"({self.write(inner)}){form.count}"
        raise TypeError(form)


def ebnf(form: Form) -> str:
    """Returns the text of a grammar, in which any `Rules` share their lexemes."""
    writer = _Writer()
    rules = {"root": writer.write(form)} | writer.rules
    return "\n".join(f"{name} ::= {body}" for name, body in rules.items())
