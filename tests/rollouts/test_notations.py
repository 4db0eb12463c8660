"""Arguments in notations other than JSON: what is written is allowed, and means the same."""

import json
from itertools import product
from random import Random

import pytest
from tokenizers import AddedToken

from rollout import CallFormat
from rollout.chat.call_formats import FORMATS
from rollout.chat.rendering import calling
from rollout.grammar.calls import calls_form, read_calls
from rollout.grammar.schema.validation import violations
from rollout.grammar.xgrammar_backend import matches
from rollout.tools import Tool
from tests.support.grammars import BACKENDS, Rules
from tests.support.templates import FAMILIES

pytestmark = pytest.mark.contract

NAMES = ["deepseek-v3.2", "gemma-4", "kimi-k3", "minimax-m3", "olmo-3", "lfm2.5"]


def closed(required=(), **properties):
    fields = {"properties": properties, "required": list(required), "additionalProperties": False}
    return {"type": "object", **fields}


def tools_of(schema):
    return {"plan": Tool({"type": "function", "function": {"name": "plan", "parameters": schema}})}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SCHEMA = closed(
    title=TEXT,
    code={"type": "string", "pattern": "^[a-c]/[0-9]{2}$"},
    Size={"type": "number"},
    mode={"enum": ["fast", "7", 8]},
    steps={"type": "array", "items": closed(["name"], name=TEXT, done={"type": "boolean"})},
    grid={"type": "array", "items": {"type": "array", "items": WHOLE}},
    extra={"type": "object", "properties": {"m": WHOLE}},
    tree={"$ref": "#/$defs/tree"},
) | {"$defs": {"tree": closed(n=WHOLE, next={"$ref": "#/$defs/tree"})}}
TEXTS = ["12", "true", "", "a, b=1) ]}", 'it\'s "so"', "C:\\new\\d", "two\nlines", "é😀 <| ]<] <"]
VALUES = [
    {},
    *({"title": text, "steps": [{"name": text, "done": False}, {"name": "b"}]} for text in TEXTS),
    {"code": "b/42", "Size": -1.5e-07, "mode": "7", "grid": [[1, 2], [], [3]]},
    {"mode": 8, "steps": [], "extra": {}, "tree": {"n": 1, "next": {"next": {"n": 2}}}},
    {"extra": {"m": 1, "a key": [True, "x", {"k": 2.5}], "z": "y"}},
]
WRONG = [{"code": "z"}, {"Size": "big"}, {"steps": [{"done": True}]}, {"other": 1}, {"mode": "8a"}]


def text_of(chat, arguments):
    text, _ = chat.renderer.written(calling([("plan", arguments, None)]))
    return text[text.index(chat.family.trigger) :].removesuffix(chat.decode([chat.call_end]))


@pytest.fixture(scope="module", params=list(product(NAMES, (False, True))), ids=str)
def chat(request, make_chat):
    family, is_special = FAMILIES[request.param[0]], request.param[1]
    added = [AddedToken(text, special=is_special) for text in family.markers]
    chat = make_chat(added, family.template, [*family.ends, "<|im_end|>"])
    chat.family = FORMATS[family.format]
    return chat


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_a_template_writes_is_allowed_and_read_back(chat, backend):
    turn = Rules(chat, backend, "required", "closed", tools_of(SCHEMA))
    for arguments in VALUES:
        text = text_of(chat, arguments)
        assert turn.accepts(text, chat.call_end), text
        (call,) = turn.read(text)[1]
        assert json.dumps(call.arguments, sort_keys=True) == json.dumps(arguments, sort_keys=True)
    assert [one for one in WRONG if turn.accepts(text_of(chat, one), chat.call_end)] == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_the_grammar_allows_is_read_as_a_valid_call(chat, backend):
    names = ("code", "mode", "grid", "tree")
    schema = SCHEMA | closed(names, **{name: SCHEMA["properties"][name] for name in names})
    turn = Rules(chat, backend, "required", "closed", tools_of(schema), parallel_calls=False)
    texts = list(filter(None, (turn.sample(Random(seed), 900) for seed in range(4))))
    assert texts
    for text in texts:
        (call,) = turn.read(text)[1]
        assert violations(schema, call.arguments) == [], text


def test_a_call_that_is_cut_off_anywhere_is_never_run(chat):
    text = text_of(chat, VALUES[4])
    for length in range(len(chat.family.trigger), len(text)):
        assert read_calls(chat.family, text[:length], tools_of(SCHEMA))[-1][0] is None


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.tag])
def test_xgrammars_own_tag_allows_what_the_grammar_does(make_chat, name):
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string

    family = FAMILIES[name]
    steps = {"type": "array", "items": closed(["n"], n={"enum": [1, 2]}), "minItems": 1}
    tools = tools_of(closed(["mode", "steps"], mode={"enum": ["a", "b"]}, steps=steps))
    try:
        tag = xgrammar.get_model_structural_tag(
            family.tag, [tools["plan"].definition], "required", reasoning=False
        )
    except ValueError:
        pytest.skip("this xgrammar has no tag for the family")
    chat = make_chat(family.markers, family.template, ["<|im_end|>"])
    turn, theirs = Rules(chat, "xgrammar", "required", "closed", tools), xgrammar.Grammar
    texts = list(filter(None, (turn.sample(Random(seed), 600) for seed in range(4))))
    lead = "\n\n" if "deepseek" in name else ""
    assert texts
    for text in texts:
        assert _is_grammar_accept_string(theirs.from_structural_tag(tag), lead + text.lstrip()), (
            text
        )


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"title='\d\x41\u00e9\''", "\\dAé'"),
        ("title='raw\nline'", "raw\nline"),
        (r'title="\ud83d\ude00\/"', "😀/"),
        (r"title='\ud83d'", "\ufffd"),
    ],
)
def test_pythons_escapes_are_read_as_python_reads_them(written, meant):
    text, tools = f"<function_calls>plan({written})</function_calls>", tools_of(SCHEMA)
    assert matches(calls_form(FORMATS["olmo-3"], tools.values(), parallel=False), text)
    assert read_calls(FORMATS["olmo-3"], text, tools)[0][0].arguments == {"title": meant}


@pytest.mark.parametrize(
    ("described", "arguments"),
    [
        ({"argument": "<$key>$value</$key>"}, "<b>1</b><a>x</b></a><c>2</c>"),
        ({"argument": "($key:$type=$value)"}, "(b:number=1)(a:string=x</b>)(c:number=2)"),
        ({"argument": "~[$key]$value~;", "item": "li"}, "~[b]1~;~[a]x</b>~;~[c]2~;"),
        ({"quote": "``", "sorted_keys": True}, "{a:``x</b>``,b:1,c:2}"),
        ({"keywords": True}, "b=1, a='x</b>', c=2"),
    ],
)
def test_a_user_can_describe_another_notation(described, arguments):
    style = CallFormat(trigger="@", call="@$name!$arguments!", **described)
    tools, text = tools_of({"properties": {"b": WHOLE, "a": TEXT}}), f"@plan!{arguments}!"
    assert matches(calls_form(style, tools.values(), parallel=False), text)
    assert read_calls(style, text, tools)[0][0].arguments == {"a": "x</b>", "b": 1, "c": 2}


@pytest.mark.parametrize(
    ("described", "problem"),
    [
        ({"keywords": True, "quote": "'"}, "only one of"),
        ({"argument": "<$value>$key;"}, r"needs \$key and then \$value"),
        ({"argument": "<$key>$value;", "types": {"string": "s"}}, r"needs \$type"),
        ({"item": "li"}, "need an `argument`"),
        ({"argument": "<$key>$value;", "item": "li"}, "start alike"),
        ({"listing": "{% for %}"}, "no Jinja"),
    ],
)
def test_a_description_that_cannot_work_is_refused(described, problem):
    with pytest.raises(ValueError, match=problem):
        CallFormat(trigger="@", call="@$name!$arguments!", **described)
