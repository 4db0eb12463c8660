"""Validates against JSON schemas that come as data, and not from a function's signature."""

from collections.abc import Mapping
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from rollout.errors import TaskError


def check_schema(schema: Mapping[str, Any]) -> None:
    """Raises `TaskError` unless `schema` is a valid JSON schema."""
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise TaskError(f"not a JSON schema, at {error.json_path}: {error.message:.200}") from None


def violations(schema: Mapping[str, Any], value: Any) -> list[str]:
    """Returns a message for each way in which `value` violates `schema`."""
    # Without an explicit registry, jsonschema would download a `$ref`.
    validator = Draft202012Validator(schema, registry=Registry())
    try:
        return [f"{error.json_path}: {error.message}" for error in validator.iter_errors(value)]
    except Unresolvable as error:
        raise TaskError(f"A schema refers to {error.ref}. Put that in its `$defs`.") from None
