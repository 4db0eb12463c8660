"""Writes the JSON texts of a schema's values as grammar nodes.

Both backends can compile a schema by themselves, but each forbids some valid values, such as any
escape in a bounded string. Spacing is that of `json.dumps`, because a weak model would otherwise
fill its turn with whitespace.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollout.errors import TaskError
from rollout.grammar.nodes import Form, Lexeme, Maybe, Repeated, Rule, Rules, any_of
from rollout.grammar.schema import numbers, strings
from rollout.grammar.schema.shapes import Constant, Schemas, Shape, Shapes, key_of
from rollout.grammar.schema.strings import ANY, InexpressibleError, Spelling, in_json

Pair = Callable[[str | None, Form, Sequence[str]], Form]
"""Writes a member, from its key and its value. A key of None is any but those listed."""


def quoted(shape: Shape, quote: str, spell: Spelling) -> Form | None:
    """Returns a shape's strings in a notation with escapes, or None if there are none."""
    least, most = shape.count("Length")
    if most is not None and least > most:
        return None
    for pattern in shape.all("pattern"):
        with suppress(InexpressibleError):
            return Lexeme((quote, strings.matching(pattern, spell), quote))
    return Lexeme((quote, strings.repeated(spell(ANY), least, most), quote))


class JsonValues:
    """Builds one grammar for values within a schema. With `compact`, spaces are optional.

    Another notation overrides the methods from `_string` to `_enclosed`.
    """

    def __init__(self, shapes: Shapes, *, compact: bool = False, sorted_keys: bool = False) -> None:
        self._shapes, self._sorted_keys = shapes, sorted_keys
        self._comma: Form = (",", Maybe(" ")) if compact else ", "
        self._colon: Form = (":", Maybe(" ")) if compact else ": "
        self._rules: dict[str, Form] = {}
        self._known: dict[str, Rule | None] = {}

    def _string(self, shape: Shape) -> Form | None:
        return quoted(shape, '"', in_json)

    def _number(self, digits: Form) -> Form:
        return Lexeme(digits)

    def _scalar(self, value: Any) -> Form:
        spellings = [json.dumps(value, ensure_ascii=escapes) for escapes in (False, True)]
        if isinstance(value, float) and value.is_integer():
            spellings.append(str(int(value)))
        return Lexeme(any_of(spellings))  # so that it is text, even if it spells a special token

    def _pair(self, name: str | None, value: Form, taken: Sequence[str]) -> Form:
        if name is not None:
            return (self._scalar(name), self._colon, value)
        key = strings.other_than(taken, in_json, ANY) if taken else Repeated(in_json(ANY))
        return (Lexeme(('"', key, '"')), self._colon, value)

    def _item(self, value: Form) -> Form:
        return value

    def _enclosed(self, inner: Form, brackets: str) -> Form:
        return (brackets[0], inner, brackets[1])

    def _ordered(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=str.lower) if self._sorted_keys else list(names)  # as in Jinja

    def _define(self, form: Form = "") -> Rule:
        name = f"r{len(self._rules)}"
        self._rules[name] = form
        return Rule(name)

    def grammar(self, root: Form) -> Rules:
        """Returns `root`, with the rules that the forms from this object refer to."""
        return Rules(root, dict(self._rules))

    def value(self, schemas: Schemas) -> Form | None:
        """Returns the values that meet all `schemas`, or None if there are none."""
        key = key_of(schemas)
        if key not in self._known:
            self._known[key] = rule = self._define()  # first, since a schema may refer to itself
            forms = list(filter(None, map(self.of, self._shapes.of(schemas))))
            self._rules[rule.name] = any_of(forms) or "null"
            if not forms:
                self._known[key] = None
        return self._known[key]

    def of(self, shape: Shape | Constant) -> Form | None:
        """Returns the values of one alternative, or None if there are none."""
        if isinstance(shape, Constant):
            return self._constant(shape.value)
        if shape.type in ("integer", "number"):
            write = numbers.integers if shape.type == "integer" else numbers.decimals
            form = write(*shape.bounds)
            return self._number(form) if form else None
        if shape.type == "string":
            return self._string(shape)
        is_object = shape.type == "object"
        inner = self.members(shape, self._pair) if is_object else self._items(shape)
        return None if inner is None else self._enclosed(inner, "{}" if is_object else "[]")

    def _joined(self, forms: Iterable[Form]) -> Form:
        return tuple(part for form in forms for part in (self._comma, form))[1:] or ""

    def _constant(self, value: Any) -> Form:
        if isinstance(value, list):
            return self._enclosed(self._joined(self._item(self._constant(v)) for v in value), "[]")
        if isinstance(value, Mapping):
            pairs = (self._pair(k, self._constant(value[k]), ()) for k in self._ordered(value))
            return self._enclosed(self._joined(pairs), "{}")
        return self._scalar(value)

    def _items(self, shape: Shape) -> Form | None:
        least, most = shape.count("Items")
        fixed = max([1, *map(len, shape.all("prefixItems"))])
        items: list[Form] = []
        while len(items) <= fixed and len(items) != most:
            if (item := self.value(shape.item(len(items)))) is None:
                break
            items.append(self._item(item))
        rest: Form = ""
        if len(items) > fixed:
            more = (self._comma, items.pop())
            if most is not None and least > most:
                return None
            rest = strings.repeated(more, max(0, least - fixed), most and most - fixed)
        elif least > len(items):
            return None
        for index in reversed(range(len(items))):
            rest = (self._comma if index else "", items[index], rest)
            rest = Maybe(rest) if index >= least else rest
        return rest

    def members(self, shape: Shape, pair: Pair) -> Form | None:
        """Returns what stands between an object's braces, or None if no object fits."""
        # What can follow a member, and what can come if there has been none yet.
        following: Form = ""
        leading: Form = ""
        member = others = None
        if other := self.value(shape.member(None)):
            member = self._define(pair(None, other, shape.names))
            following = others = self._define(Repeated((self._comma, member)))
            leading = Maybe((member, following))
        for name in reversed(self._ordered(shape.names)):
            is_required = name in shape.required
            if (value := self.value(shape.member(name))) is None:
                if is_required:
                    return None
                continue
            own = pair(name, value, ())
            leading = (own, following) if is_required else any_of([(own, following), leading])
            later = (self._comma, own)
            following = self._define((later if is_required else Maybe(later), following))
            if member and others and self._sorted_keys:  # other keys may then come anywhere
                following = self._define((others, following))
                leading = any_of([(member, following), leading])
        return leading

    def all_members(self, pair: Pair | None = None) -> Form:
        """Returns the grammar of a tool's arguments, without braces."""
        forms = (self.members(shape, pair or self._pair) for shape in self._shapes.objects())
        root = any_of(form for form in forms if form is not None)
        return root and self.grammar(root)


def json_form(schema: Mapping[str, Any], *, only_objects: bool = False) -> Form:
    """Returns the JSON texts of a schema's values. Raises `TaskError` if it has none."""
    shapes = Shapes(schema)
    values = JsonValues(shapes)
    schemas = (schema, {"type": "object"}) if only_objects else (schema,)
    if (root := values.value(schemas)) is None:
        objects = (s for s in shapes.of(schemas) if isinstance(s, Shape) and s.type == "object")
        names = (n for s in objects for n in s.required if values.value(s.member(n)) is None)
        where = next((f" for {name!r}" for name in names), "")
        raise TaskError(
            f"impossible: no value{where} meets the schema. Check `type` against `enum`, and the "
            "bounds"
        )
    return values.grammar(root)
