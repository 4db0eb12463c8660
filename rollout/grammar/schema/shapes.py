"""Resolves a JSON schema's references and combinators into alternatives that each have one type.

An alternative may allow more than the schema, and never less. What it leaves out, such as `not`,
`multipleOf` or the exclusiveness of `oneOf`, is judged by validation after the call.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from types import NoneType
from typing import Any
from urllib.parse import unquote

from rollout.grammar.schema.validation import validator_for

Schemas = tuple[Any, ...]
"""Schemas that all apply to one value."""

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_CONSTANTS = {"boolean": (True, False), "null": (None,)}
_MAX_ALTERNATIVES = 256


@dataclass(frozen=True)
class Constant:
    value: Any

    @property
    def type(self) -> str:
        kinds = {dict: "object", list: "array", str: "string", bool: "boolean", NoneType: "null"}
        return kinds.get(type(self.value), "number")

    @property
    def shape(self) -> "Shape":
        """A list or an object, as a shape whose members are constants."""
        if isinstance(self.value, list):
            return Shape("array", [{"prefixItems": [{"const": one} for one in self.value]}])
        properties = {name: {"const": value} for name, value in self.value.items()}
        fixed = {"properties": properties, "required": list(properties)}
        return Shape("object", [fixed | {"additionalProperties": False}])


@dataclass(frozen=True)
class Shape:
    """The values of one `type`, under the plain keywords of all `parts`."""

    type: str
    parts: Sequence[Mapping[str, Any]]

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def count(self, name: str) -> tuple[int, int | None]:
        """Returns the bounds that a pair of keywords such as `minItems` and `maxItems` sets."""
        most = min(self.all(f"max{name}"), default=None)
        return int(max(self.all(f"min{name}"), default=0)), most and int(most)

    @property
    def bounds(self) -> tuple[float, float]:
        """A number's bounds. Those of an integer are whole, and both are included."""
        low, high = [-math.inf, *self.all("minimum")], [math.inf, *self.all("maximum")]
        above, below = self.all("exclusiveMinimum"), self.all("exclusiveMaximum")
        if self.type == "number":
            return max(low + above), min(high + below)
        low = [math.ceil(x) if math.isfinite(x) else x for x in low]
        high = [math.floor(x) if math.isfinite(x) else x for x in high]
        above = [math.floor(x) + 1 for x in above if math.isfinite(x)]
        return max(low + above), min(high + [math.ceil(x) - 1 for x in below if math.isfinite(x)])

    @property
    def required(self) -> list[str]:
        return [name for names in self.all("required") for name in names]

    @property
    def names(self) -> list[str]:
        """An object's known keys, in the order in which they are written."""
        declared = (name for properties in self.all("properties") for name in properties)
        return list(dict.fromkeys([*declared, *self.required]))

    def member(self, name: str | None) -> Schemas:
        """Returns the schemas of an object's value. None stands for any key that is not known."""
        schemas = []
        for part in self.parts:
            if name in part.get("properties", ()):
                schemas.append(part["properties"][name])
            elif "patternProperties" not in part:
                schemas.append(part.get("additionalProperties", True))
        return tuple(schemas)

    def item(self, index: int) -> Schemas:
        """Returns the schemas of an array's item."""
        schemas = []
        for part in self.parts:
            prefix = part.get("prefixItems", ())
            schemas.append(prefix[index] if index < len(prefix) else part.get("items", True))
        return tuple(schemas)


class Shapes:
    """Finds the alternatives of the schemas within `root`."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._validator = validator_for(root)

    def allows(self, schemas: Schemas, value: Any) -> bool:
        return all(self._validator.evolve(schema=schema).is_valid(value) for schema in schemas)

    def _target(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            return True
        target: Any = self._root
        try:
            for step in reference.split("/")[1:]:
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, ValueError, TypeError):
            return True
        return target

    def _conjunctions(
        self, pending: Schemas, parts: tuple[Any, ...], *, branches: bool
    ) -> Iterator[tuple[Any, ...]]:
        """Yields each way to choose among `anyOf` and `oneOf`, as the schemas that then apply."""
        if not pending:
            yield parts
            return
        schema, rest = pending[0], pending[1:]
        if isinstance(schema, list):  # the options of a choice
            for option in schema if branches else [True]:
                yield from self._conjunctions((option, *rest), parts, branches=branches)
        elif schema is True or any(schema is part for part in parts):
            yield from self._conjunctions(rest, parts, branches=branches)
        elif schema is not False and schema.get("not") not in (True, {}):
            more = [self._target(schema["$ref"])] if "$ref" in schema else []
            more += schema.get("allOf", ())
            more += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
            yield from self._conjunctions((*more, *rest), (*parts, schema), branches=branches)

    def _of_parts(self, parts: Sequence[Mapping[str, Any]]) -> Iterator[Shape | Constant]:
        for part in parts:
            if "const" in part or "enum" in part:
                values = [part["const"]] if "const" in part else part["enum"]
                yield from (Constant(one) for one in values if self.allows(tuple(parts), one))
                return
        types = set(_TYPES)
        for named in (part["type"] for part in parts if "type" in part):
            given = {named} if isinstance(named, str) else set(named)
            if "number" in given:
                given.add("integer")
            types &= given
        if "number" in types:
            types.discard("integer")
        for kind in sorted(types, key=_TYPES.index):
            if kind in _CONSTANTS:
                yield from map(Constant, _CONSTANTS[kind])
            else:
                yield Shape(kind, parts)

    def of(self, schemas: Schemas) -> list[Shape | Constant]:
        """Returns alternatives that together cover every value that meets all `schemas`."""
        found = list(islice(self._conjunctions(schemas, (), branches=True), _MAX_ALTERNATIVES + 1))
        if len(found) > _MAX_ALTERNATIVES:
            found = list(self._conjunctions(schemas, (), branches=False))
        return [shape for parts in found for shape in self._of_parts(parts)]

    def objects(self) -> Iterator[Shape]:
        """Yields the alternatives of `root` that are objects, as a tool's arguments must be."""
        for shape in self.of((self._root,)):
            if shape.type == "object":
                yield shape.shape if isinstance(shape, Constant) else shape


def key_of(schemas: Schemas) -> str:
    """Returns a text that is equal for schemas which differ only in their annotations."""
    annotations = ("title", "description", "default", "examples")
    bare = (
        {k: v for k, v in one.items() if k not in annotations} if isinstance(one, Mapping) else one
        for one in schemas
    )
    texts = (json.dumps(one, default=str) for one in bare if one not in (True, {}))
    return "".join(dict.fromkeys(texts))
