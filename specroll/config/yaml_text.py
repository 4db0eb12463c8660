"""Parses YAML so that a setting which is text stays text, and so that aliases cannot fill memory.

YAML 1.1 takes `no` for a boolean, `2024-12-29` for a date and `1e-3` for text. Which is meant
depends on the type: `enable_thinking: no` is a boolean, and `enum: [yes, no]` is text.
"""

import re
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import BaseModel
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from rollout import RolloutSettings
from sglang_bridge.secrets import masked

MAX_SIZE = 2**21
"""The most characters and values in a document, with its aliases written out."""

_TAG = "tag:yaml.org,2002:"
_TEXT_KEYWORDS = ("pattern", "format", "required", "$ref", "$comment")
_VALUE_KEYWORDS = ("enum", "const", "default", "examples")
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_JSON_SCALAR = re.compile(r"true|false|True|False|TRUE|FALSE|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_QUOTED_NAME = re.compile(r"(?:(?<=alias)|(?<=tag)|(?<=handle)) ['\"].*")
_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")

_JSON_SCHEMA = object()
_MESSAGE = {"role": str, "name": str, "tool_call_id": str, "content": str, "tool_calls": Any}
# The settings that are typed as plain dicts, and `base`, which is gone before validation.
_READ_AS = {
    "answer_schema": _JSON_SCHEMA,
    "preamble": _MESSAGE,
    "rollout": RolloutSettings,
    "base": str,
}


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # which would quote the value
            problem = f"a value is no valid {node.tag.removeprefix(_TAG)}"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark) from None


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [part for pair in node.value for part in pair]
    return list(node.value) if isinstance(node, SequenceNode) else []


def _refuse_repeated_keys(node: MappingNode) -> None:
    """PyYAML would silently keep the last."""
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, ScalarNode)):
        if key.value in seen:
            raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
        seen.add(key.value)


def _check(node: Node, sizes: dict[int, int]) -> int:
    """Returns a node's size, and refuses one that is too large or repeats a key."""
    if id(node) not in sizes:
        sizes[id(node)] = MAX_SIZE + 1  # if it contains itself
        own = len(node.value) if isinstance(node, ScalarNode) else 0
        sizes[id(node)] = 1 + own + sum(_check(child, sizes) for child in _children(node))
        if isinstance(node, MappingNode):
            _refuse_repeated_keys(node)
    if sizes[id(node)] > MAX_SIZE:
        raise ValueError(f"with its aliases written out, it has over {MAX_SIZE:,} characters")
    return sizes[id(node)]


def _scalars(node: Node) -> list[ScalarNode]:
    """Returns the unquoted scalars in a node, other than null."""
    if isinstance(node, ScalarNode):
        is_plain = node.style is None and node.tag not in (_TAG + "null", _TAG + "merge")
        return [node] if is_plain else []
    return [scalar for child in _children(node) for scalar in _scalars(child)]


def _keep_as_text(node: Node) -> None:
    for scalar in _scalars(node):
        scalar.tag = _TAG + "str"


def _retag_values(node: Node, types: set[str]) -> None:
    """Reads a schema's values as its `types` say, or else as JSON would."""
    for scalar in _scalars(node):
        is_typed = (
            "boolean" in types if scalar.tag == _TAG + "bool" else types & {"integer", "number"}
        )
        if types - {"null"} == {"string"} or not (is_typed or _JSON_SCALAR.fullmatch(scalar.value)):
            scalar.tag = _TAG + "str"
        elif "number" in types and _SCIENTIFIC.fullmatch(scalar.value):
            scalar.tag = _TAG + "float"


def _retag_schema(node: Node) -> None:
    if not isinstance(node, MappingNode):
        for item in _children(node):
            _retag_schema(item)
        return
    named = [value for key, value in node.value if key.value == "type"]
    types = {str(one.value) for value in named for one in _children(value) or [value]}
    for key, value in node.value:
        is_text = key.value in _TEXT_KEYWORDS and value.tag != _TAG + "bool"
        if is_text or key.value in ("title", "description"):
            _keep_as_text(value)
        elif key.value in _VALUE_KEYWORDS:
            _retag_values(value, types)
        elif key.value in _NUMBER_KEYWORDS:
            _retag_values(value, {"number", "boolean"})
        elif key.value in _NAMING_KEYWORDS and isinstance(value, MappingNode):
            for name, schema in value.value:
                _keep_as_text(name)
                _retag_schema(schema)
        elif key.value == "type":  # where `null` is the name of a type
            for one in _children(value) or [value]:
                if isinstance(one, ScalarNode):
                    one.tag = _TAG + "str"
        else:
            _retag_schema(value)


def _options(kind: Any) -> list[Any]:
    """Returns the types that a value, or an item of it, may have."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _options(arguments[0])
    if origin is Literal:
        return list(map(type, arguments))
    if origin in (Union, UnionType, tuple, list):
        return [option for one in arguments if one is not ... for option in _options(one)]
    return [kind]


def _member(kind: Any, key: str) -> Any:
    """Returns the type of what is under `key`, or None if that is not ours to read."""
    for option in _options(kind):
        if isinstance(option, dict):
            return option.get(key)
        if get_origin(option) is dict:
            return get_args(option)[1]
        if isinstance(option, type) and issubclass(option, BaseModel):
            field = option.model_fields.get(key)
            return _READ_AS.get(key, field and field.annotation)
    return kind if kind in (Any, str) else None


def _under(setting: str, node: Node) -> Node:
    """Returns `node` within a mapping for each part of a name such as `a.b`."""
    for name in reversed(setting.split(".") if setting else []):
        node = MappingNode(_TAG + "map", [(ScalarNode(_TAG + "str", name), node)])
    return node


def _retag(node: Node, kind: Any) -> None:
    options = _options(kind)
    if kind is _JSON_SCHEMA:
        _retag_schema(node)
    elif isinstance(node, MappingNode):
        for key, value in node.value:
            if any(get_origin(option) is dict for option in options):
                _keep_as_text(key)
            name, _, inner = str(key.value).partition(".")
            _retag(_under(inner, value), kind if name == "<<" else _member(kind, name))
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _retag(item, kind)
    elif str in options or _member(kind, "") is str:  # one text may stand for a dict of them
        _keep_as_text(node)
    elif kind is Any and node.tag == _TAG + "timestamp":  # which JSON could not hold
        node.tag = _TAG + "str"


def load(text: bytes | str, kind: Any = None, setting: str = "") -> Any:
    """Returns a document, or the value of one `setting` in it. Raises `ValueError`.

    `kind` is the document's pydantic model, or a dict of those for some of its keys. Without one,
    PyYAML's own rules hold.
    """
    if len(text) > MAX_SIZE:
        raise ValueError(f"it has over {MAX_SIZE:,} characters")
    try:
        loader = _Loader(text)
        if (node := loader.get_single_node()) is None:
            return None
        _check(node, {})
        _retag(_under(setting, node), kind)
        return loader.construct_document(node)
    except yaml.YAMLError as error:
        if isinstance(error, yaml.MarkedYAMLError):
            # Its message would quote the line, or the alias or tag in it, which may be a secret.
            for mark in filter(None, (error.context_mark, error.problem_mark)):
                mark.buffer = None
            error.problem = error.problem and _QUOTED_NAME.sub("", error.problem)
        raise ValueError(masked(str(error))) from None
