"""Writes the JSON texts of a schema's values as grammar nodes.

Both backends can compile a schema by themselves, but each forbids some valid values, such as any
escape in a bounded string. Spacing is that of `json.dumps`, because a weak model would otherwise
fill its turn with whitespace.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rollout.errors import TaskError
from rollout.grammar.nodes import Form, Lexeme, Maybe, Repeated, Rule, Rules, any_of
from rollout.grammar.schema import numbers, strings
from rollout.grammar.schema.shapes import Constant, Schemas, Shape, Shapes, key_of
from rollout.grammar.schema.strings import ANY, InexpressibleError, in_json


def _quoted(text: Form) -> Form:
    return Lexeme(('"', text, '"'))


def _string(shape: Shape) -> Form | None:
    least, most = shape.count("Length")
    if most is not None and least > most:
        return None
    for pattern in shape.all("pattern"):
        with suppress(InexpressibleError):
            return _quoted(strings.matching(pattern, in_json))
    return _quoted(strings.repeated(in_json(ANY), least, most))


class JsonValues:
    """Builds one grammar for values within a schema. With `compact`, spaces are optional."""

    def __init__(self, shapes: Shapes, *, compact: bool = False) -> None:
        self._shapes = shapes
        self._comma: Form = (",", Maybe(" ")) if compact else ", "
        self._colon: Form = (":", Maybe(" ")) if compact else ": "
        self._rules: dict[str, Form] = {}
        self._known: dict[str, Rule | None] = {}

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
            return Lexeme(form) if form else None
        if shape.type == "string":
            return _string(shape)
        return self._object(shape) if shape.type == "object" else self._array(shape)

    def _joined(self, forms: list[Form]) -> tuple[Form, ...]:
        return tuple(part for form in forms for part in (self._comma, form))[1:]

    def _constant(self, value: Any) -> Form:
        if isinstance(value, list):
            return ("[", *self._joined(list(map(self._constant, value))), "]")
        if isinstance(value, Mapping):
            pairs = [(self._constant(k), self._colon, self._constant(v)) for k, v in value.items()]
            return ("{", *self._joined(list(pairs)), "}")
        spellings = [json.dumps(value, ensure_ascii=escapes) for escapes in (False, True)]
        if isinstance(value, float) and value.is_integer():
            spellings.append(str(int(value)))
        return Lexeme(any_of(spellings))  # so that it is text, even if it spells a special token

    def _array(self, shape: Shape) -> Form | None:
        least, most = shape.count("Items")
        fixed = max([1, *map(len, shape.all("prefixItems"))])
        items: list[Form] = []
        while len(items) <= fixed and len(items) != most:
            if (item := self.value(shape.item(len(items)))) is None:
                break
            items.append(item)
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
        return ("[", rest, "]")

    def _object(self, shape: Shape) -> Form | None:
        # What can follow a member, and what can come if there has been none yet.
        following: Form = ""
        leading: Form = ""
        if other := self.value(shape.member(None)):
            key = strings.other_than(shape.names, in_json, ANY) if shape.names else None
            member = self._define((_quoted(key or Repeated(in_json(ANY))), self._colon, other))
            following = self._define(Repeated((self._comma, member)))
            leading = Maybe((member, following))
        for name in reversed(shape.names):
            is_required = name in shape.required
            if (value := self.value(shape.member(name))) is None:
                if is_required:
                    return None
                continue
            pair = (self._constant(name), self._colon, value)
            leading = (pair, following) if is_required else any_of([(pair, following), leading])
            later = (self._comma, pair)
            following = self._define((later if is_required else Maybe(later), following))
        return ("{", leading, "}")


def json_form(
    schema: Mapping[str, Any], *, compact: bool = False, only_objects: bool = False
) -> Form:
    """Returns the JSON texts of a schema's values. Raises `TaskError` if it has none."""
    shapes = Shapes(schema)
    values = JsonValues(shapes, compact=compact)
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
