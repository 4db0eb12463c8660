"""A schema keeps its meaning in the grammar, by the verdict of a JSON Schema validator."""

import json
import re
from random import Random

import pytest
from jsonschema import Draft202012Validator

from rollout import Prompt
from rollout.grammar.calls import Call
from rollout.tools.tool import tools_for_prompt
from tests.support.grammars import BACKENDS, Rules

pytestmark = [pytest.mark.contract, pytest.mark.parametrize("backend", BACKENDS)]

NAMES = ["a", "ab", "b c", 'q"\\', "é", "type"]
TEXTS = [
    "",
    "a",
    "ab",
    "abab",
    "xaby",
    "A",
    "7",
    "42",
    "a-1",
    "é",
    "😀",
    "a\nb",
    'x = "a"\n\ty\\',
    "\0",
]
NUMBERS = [*range(-12, 13), 99, 100, 101, 1234, -250, 0.5, -0.5, 2.25, 1e-7, 1.5e20, 10**25]
PATTERNS = [
    "^[a-c]+$",
    "ab",
    r"^\d{1,2}$",
    "^a|b$",
    "^(ab)*$",
    "^.+$",
    "^[^a]*$",
    r"^\w-\d$",
    '"',
    r"^\S",
]
# Keywords that only validation enforces.
LOOSE = [
    {"type": "integer", "multipleOf": 3},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 2.25},
    {"type": "number", "minimum": -0.5, "maximum": 1e-7},
    {"type": "string", "pattern": "(?i)^(?=a)ab"},
    {"type": "string", "pattern": "a", "maxLength": 2},
    {"type": "string", "format": "date"},
    {"type": "string", "minLength": 2, "maxLength": 300},
    {"type": "array", "uniqueItems": True, "contains": {"const": 7}},
    {
        "type": "object",
        "patternProperties": {"^a": {"type": "integer"}},
        "additionalProperties": False,
    },
    {"not": {"type": "string"}},
    {"oneOf": [{"type": "integer"}, {"minimum": 3}]},
    {"if": {"type": "string"}, "then": {"maxLength": 1}},
]
TREE = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}}


def some(random, **options):
    return {key: value for key, value in options.items() if random.random() < 0.6}


def an_object(random, depth, loose):
    names = random.sample(NAMES, random.randint(0, 3))
    extra = random.choice([False, False, {"type": "integer"}])
    properties = {name: a_schema(random, depth - 1, loose) for name in names}
    optional = some(random, required=names[: random.randint(0, 2)], additionalProperties=extra)
    return {"type": "object", "properties": properties} | optional


def a_schema(random, depth, loose):
    def inner():
        return a_schema(random, depth - 1, loose)

    low, count = random.choice([-250, -11, -1, 0, 1, 9, 100]), random.randint(0, 2)
    leaves = [
        lambda: (
            {"type": "integer"}
            | some(random, minimum=low, maximum=low + random.choice([0, 9, 400]))
        ),
        lambda: {"type": "integer", "exclusiveMinimum": low - 0.5, "exclusiveMaximum": low + 3},
        lambda: (
            {"type": "string"}
            | some(random, minLength=count, maxLength=count + random.choice([0, 12]))
        ),
        lambda: {"type": "string", "pattern": random.choice(PATTERNS)},
        lambda: {"type": random.sample(["string", "number", "boolean", "null"], 2)},
        lambda: {"enum": random.sample([*TEXTS, 7, 0.5, None, True, [1], {"a": 1}], 3)},
        lambda: {"$ref": "#/$defs/tree"},
        *[lambda: random.choice(LOOSE)] * 3 * loose,
    ]
    nested = [
        lambda: an_object(random, depth, loose),
        lambda: (
            {"type": "array", "items": inner()} | some(random, minItems=count, maxItems=count + 1)
        ),
        lambda: {"type": "array", "prefixItems": [inner(), inner()]} | some(random, items=False),
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"allOf": [{"type": "integer", "minimum": low}, {"maximum": low + 20}]},
        lambda: {"allOf": [an_object(random, depth, loose), {"required": ["a"]}]},
        lambda: an_object(random, depth, loose) | {"anyOf": [{"required": [n]} for n in NAMES[:2]]},
    ]
    return random.choice(leaves + nested * 2 * (depth > 0))()


def a_value(random, schema, depth=3):
    """A value that is often valid, with its keys in the schema's order."""
    schema = schema if isinstance(schema, dict) else {}
    for keyword in ("anyOf", "allOf"):
        if keyword in schema and "properties" not in schema:
            return a_value(
                random, random.choice(schema[keyword][: 1 + (keyword == "anyOf")]), depth
            )
    if "enum" in schema:
        return random.choice(schema["enum"])
    kind = schema.get("type") or random.choice(["string", "integer", "array", "null", "boolean"])
    kind = random.choice(kind) if isinstance(kind, list) else kind
    if kind == "object":
        known = schema.get("properties", {})
        keys = [*known, *(name for name in ("a", "ab", "abc") if name not in known)]
        chosen = [key for key in keys if random.random() < (0.8 if key in known else 0.15)]
        return {key: a_value(random, known.get(key), depth - 1) for key in chosen}
    if kind == "array":
        items = [*schema.get("prefixItems", []), *[schema.get("items")] * 3]
        return [
            a_value(random, item, depth - 1) for item in items[: random.randint(0, 3 * (depth > 0))]
        ]
    pools = {"string": TEXTS, "null": [None], "boolean": [True, False]}
    return random.choice(pools.get(kind, NUMBERS))


def turn_for(chat, backend, schema, **settings):
    definitions = Prompt("-", tools=[{"name": "f", "parameters": schema}]).tools
    tools = tools_for_prompt({}, definitions)
    return Rules(chat, backend, "required", "closed", tools, parallel_calls=False, **settings)


def parameters(random, loose):
    properties = {name: a_schema(random, 2, loose) for name in random.sample(NAMES, 2)}
    return {"type": "object", "properties": properties, "$defs": {"tree": TREE}} | some(
        random, additionalProperties=False
    )


def test_every_valid_value_can_be_written(make_chat, backend):
    chat, random, checked = make_chat(), Random(0), 0
    for _ in range(60):
        schema = parameters(random, loose=True)
        turn, validator = turn_for(chat, backend, schema), Draft202012Validator(schema)
        values = (a_value(random, schema) for _ in range(40))
        for value in list(filter(validator.is_valid, values))[:6]:
            call = json.dumps({"name": "f", "arguments": value}, ensure_ascii=False)
            assert turn.accepts(f"<tool_call>\n{call}\n</tool_call>"), (schema, value)
            checked += bool(value)
    assert checked > 150


def test_a_hundred_tools_with_open_objects_fit_one_grammar(make_chat, backend):
    def definition(number):
        names = ["".join(Random(8 * number + n).choices("abcdefgh_", k=10)) for n in range(8)]
        properties = {name: {"type": "integer"} for name in [*names, "size"]}
        return {"name": f"f{number}", "parameters": {"properties": properties}}

    tools = tools_for_prompt({}, Prompt("-", tools=list(map(definition, range(100)))).tools)
    turn = Rules(make_chat(), backend, "required", "closed", tools)
    call = '<tool_call>\n{"name": "f99", "arguments": {"%s": "x"}}\n</tool_call>'
    keys = ["size", "siz", "sizes", "Size", "siZe", "sé", "s\\n"]
    assert [key for key in keys if not turn.accepts(call % key)] == ["size"]


def test_every_call_that_can_be_written_is_valid(make_chat, backend):
    chat, random, checked = make_chat(), Random(1), 0
    for _ in range(40):
        schema = parameters(random, loose=False)
        turn, validator = turn_for(chat, backend, schema), Draft202012Validator(schema)
        for text in filter(None, (turn.sample(random) for _ in range(4))):
            (call,) = turn.read(text)[1]
            assert validator.is_valid(call.arguments), (schema, text)
            checked += 1
    assert checked > 100


@pytest.mark.parametrize("pattern", ["^.$", "^[^é]$", "^[é-𝒜]$", r"^\w$", "^[ߐ-퀀]$"])  # noqa: RUF001
def test_a_class_of_characters_is_exact_in_every_length_of_utf8(make_chat, backend, pattern):
    turn = turn_for(make_chat(), backend, {"properties": {"a": {"pattern": pattern}}})
    edges = [
        0x7E,
        0x80,
        0xE9,
        0x7D0,
        0x800,
        0x1000,
        0xD000,
        0xD55C,
        0xD7FE,
        0xE001,
        0x10000,
        0x1D49C,
    ]
    for char in (chr(edge + step) for edge in [*edges, 0x10FFFE] for step in (-1, 0, 1)):
        text = f'<tool_call>\n{{"name": "f", "arguments": {{"a": "{char}"}}}}\n</tool_call>'
        assert turn.accepts(text) == bool(re.search(pattern, char)), hex(ord(char))


@pytest.mark.parametrize("most", [40, 400])
def test_a_bounded_string_has_escapes_and_its_bound(make_chat, backend, most):
    schema = {"properties": {"code": {"type": "string", "maxLength": most}}}
    turn = turn_for(make_chat(), backend, schema)
    texts = [
        json.dumps('x = "a"\nprint(x)'),
        json.dumps("a" * most),
        json.dumps("a" * (most + 1)),
        '"a\tb"',
    ]
    call = '<tool_call>\n{"name": "f", "arguments": {"code": %s}}\n</tool_call>'
    assert [turn.accepts(call % text) for text in texts] == [True, True, False, False]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "integer"]}, "red", "red"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": "string"}, '"null"', '"null"'),
        ({"type": "string", "pattern": "b"}, "abc\n", "abc\n"),
        ({"enum": ["1", "", 2, None]}, "1", "1"),
        ({"enum": ["1", "", 2, None]}, "", ""),
        ({"enum": ["1", "", 2, None]}, "None", None),
        ({"$ref": "#/definitions/word"}, "12", "12"),
        ({"type": "array", "items": {"type": "boolean"}}, "[true, false]", [True, False]),
        ({}, "any text", "any text"),
    ],
)
def test_a_value_in_tags_is_read_as_its_schema_says(make_chat, backend, schema, written, value):
    root = {"properties": {"v": schema}, "definitions": {"word": {"type": "string"}}}
    turn = turn_for(make_chat(), backend, root, call_format="qwen3-coder")
    argument = f"<parameter=v>\n{written}\n</parameter>"
    text = f"<tool_call>\n<function=f>\n{argument}\n</function>\n</tool_call>"
    assert turn.accepts(text)
    assert json.dumps(turn.read(text)[1]) == json.dumps([Call("f", {"v": value})])
