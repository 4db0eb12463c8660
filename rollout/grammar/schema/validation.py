"""Reads JSON schemas that come as data, and not from a signature, and validates against them."""

from collections.abc import Iterator, Mapping
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from rollout.errors import TaskError

# As BFCL, Gemini and tools in Python, Java and JavaScript spell them, in lower case.
_TYPE_NAMES = {
    "object": "object dict map hashmap hashtable",
    "array": "array list tuple set arraylist queue stack",
    "string": "string str char",
    "integer": "integer int long short byte bigint",
    "number": "number float double",
    "boolean": "boolean bool",
    "null": "null none",
}
_TYPES = {name: kind for kind, names in _TYPE_NAMES.items() for name in names.split()}
_ANY_TYPE = ("any", "")
_HOLD_A_SCHEMA = ("items", "additionalProperties", "contains", "not", "if", "then", "else")
_HOLD_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_HOLD_A_MAPPING = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Python's `re` lacks parts of JSON Schema's syntax, such as `\\p{L}`."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


_Validator: Any = validators.extend(Draft202012Validator, {"pattern": _pattern})  # type: ignore[no-untyped-call]


def _subschemas(schema: Mapping[str, Any]) -> Iterator[Any]:
    yield from (schema[key] for key in _HOLD_A_SCHEMA if key in schema)
    yield from (one for key in _HOLD_A_LIST for one in schema.get(key, ()))
    yield from (one for key in _HOLD_A_MAPPING for one in schema.get(key, {}).values())


def _with_standard_type(schema: dict[str, Any]) -> None:
    given = schema.get("type")
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        return
    types = list(dict.fromkeys(_TYPES.get(name.lower(), name) for name in names))
    if schema.get("nullable") is True and "null" not in types:  # OpenAPI's
        types.append("null")
    schema["type"] = types[0] if isinstance(given, str) and len(types) == 1 else types
    if any(name.lower() in _ANY_TYPE for name in names):
        del schema["type"]


def _with_standard_required(schema: dict[str, Any]) -> None:
    """An old draft marks each required property, where its object now lists them."""
    if isinstance(schema.get("required"), bool):  # a property's own, which its object has taken
        del schema["required"]
    properties, listed = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, Mapping) and isinstance(listed, list):
        for name, one in properties.items():
            if isinstance(one, Mapping) and one.get("required") is True and name not in listed:
                schema["required"] = listed = [*listed, name]


def standardised(given: Any) -> Any:
    """Returns a schema with other ecosystems' type names and older drafts' keywords replaced."""
    if not isinstance(given, Mapping):
        return given
    schema = dict(given)
    _with_standard_type(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.pop("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    _with_standard_required(schema)
    for key, value in schema.items():
        if key in _HOLD_A_SCHEMA:
            schema[key] = standardised(value)
        elif key in _HOLD_A_LIST and isinstance(value, list):
            schema[key] = list(map(standardised, value))
        elif key in _HOLD_A_MAPPING and isinstance(value, Mapping):
            schema[key] = {name: standardised(one) for name, one in value.items()}
    return schema


def _check_usable(schema: Any, resolver: Any) -> None:
    """Raises `TaskError` for a pattern or a reference that would fail only at a call."""
    if not isinstance(schema, Mapping):
        return
    try:
        regex.compile(schema.get("pattern", ""))
        if "$ref" in schema and "$id" not in schema:
            resolver.lookup(schema["$ref"])
    except regex.error as error:
        raise TaskError(
            f"not a JSON schema: {schema['pattern']!r:.80} is no pattern ({error})"
        ) from None
    except Unresolvable:
        raise TaskError(f"incomplete: put {schema['$ref']} in the schema's `$defs`") from None
    for inner in _subschemas(schema):
        _check_usable(inner, resolver)


def check_schema(schema: Mapping[str, Any]) -> None:
    """Raises `TaskError` unless `schema` is a valid JSON schema."""
    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(formats=()))
    except SchemaError as error:
        raise TaskError(f"not a JSON schema, at {error.json_path}: {error.message:.200}") from None
    _check_usable(schema, Registry().resolver_with_root(DRAFT202012.create_resource(schema)))


def validator_for(schema: Mapping[str, Any]) -> Any:
    # Without an explicit registry, jsonschema would download a `$ref`. And it would switch to the
    # rules of an older `$schema`, whose keywords have been replaced.
    return _Validator({k: v for k, v in schema.items() if k != "$schema"}, registry=Registry())


def violations(schema: Mapping[str, Any], value: Any) -> list[str]:
    """Returns a message for each way in which `value` violates `schema`."""
    try:
        return [f"{e.json_path}: {e.message}" for e in validator_for(schema).iter_errors(value)]
    except Unresolvable as error:
        raise TaskError(f"A schema refers to {error.ref}. Put that in its `$defs`.") from None
