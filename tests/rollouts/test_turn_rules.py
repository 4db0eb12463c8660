"""What each kind of turn may say, in both grammar libraries, and how it is read."""

import json
import random
from contextlib import suppress
from itertools import filterfalse
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from rollout import RolloutError, TaskError
from rollout.grammar.calls import Call
from rollout.grammar.cursor import allows
from rollout.grammar.schema.validation import violations
from rollout.tools.tool import make_tools
from sglang_bridge.engine_status import ServerInfo
from tests.support.grammars import Rules
from tests.support.task import Digit, add

pytestmark = pytest.mark.contract


class Point(BaseModel, extra="forbid"):
    x: Digit


def draw(
    color: Literal["red", "blue"],
    at: Point,
    code: Annotated[str, Field(pattern="^[a-c]/[0-9]{2}$")] = "a/00",
    filled: bool = False,
) -> None:
    """Draw."""


def write(text: str, note: str | None = None) -> None:
    """Write."""


TOOLS = make_tools([add, draw, write])
ANSWER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml(name, **arguments):
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def llama(name, **arguments):
    return json.dumps({"name": name, "parameters": arguments})


WRITERS = {"hermes": hermes, "qwen3-coder": xml, "llama3": llama}
CALL, THOUGHT = hermes("add", a=1, b=2), "<think>so</think>\n\n"


@pytest.fixture(params=["xgrammar", "llguidance"])
def rules(request, chat):
    return lambda *args, **options: Rules(chat, request.param, *args, **{"tools": TOOLS} | options)


@pytest.mark.parametrize(
    ("choice", "state", "settings", "good", "bad"),
    [
        (
            "auto",
            "absent",
            {},
            ["Hi <b>", CALL, f"So. {CALL}\n{CALL}", THOUGHT + CALL, THOUGHT + "Hi"],
            [hermes("sub"), hermes("add", a=1), "<think>so", f"<think>{CALL}", "so</think>"],
        ),
        ("auto", "open", {}, ["so</think>\n\nHi", f"</think>\n\n{CALL}"], ["Hi", CALL]),
        ("auto", "closed", {}, ["Hi", CALL], [THOUGHT + CALL]),
        ("auto", "absent", {"reasoning": "none"}, ["Hi", CALL], [THOUGHT + CALL]),
        ("auto", "absent", {"parallel_calls": False}, [CALL], [f"{CALL}\n{CALL}"]),
        ("none", "absent", {}, ["Hi", THOUGHT + "Hi"], [CALL]),
        ("required", "absent", {}, [CALL, f"{THOUGHT}{CALL}\n{CALL}"], ["Hi", "", THOUGHT]),
        ("required", "absent", {"reasoning": "required"}, [THOUGHT + CALL], [CALL]),
        ("required", "closed", {"reasoning": "required"}, [CALL], [THOUGHT + CALL]),
        ("required", "open", {"boundary": "parser"}, [f"{{</think>\n\n{CALL}"], ["</think>\n\nHi"]),
        ("required", "closed", {"boundary": "parser"}, [CALL], ["Hi"]),
        ("write", "absent", {}, [hermes("write", text="x")], [CALL]),
        ("auto", "absent", {"answer_schema": ANSWER}, [CALL, THOUGHT + '{"n": 1}'], ["Hi", "{}"]),
        ("none", "absent", {"answer_schema": ANSWER}, ['{"n": 1}'], [CALL, '{"n": "1"}']),
    ],
)
def test_a_turn_may_say_only_what_its_situation_allows(rules, choice, state, settings, good, bad):
    turn = rules(choice, state, **settings)
    assert [text for text in good + bad if turn.accepts(text)] == good


@pytest.mark.parametrize("style", WRITERS)
def test_a_call_as_its_family_writes_it_is_allowed_and_read_back(rules, style):
    turn, say = rules("auto", call_format=style), WRITERS[style]
    calls = [
        ("draw", {"color": "red", "at": {"x": 3}, "code": "b/42", "filled": True}),
        ("write", {"text": "12"}),
        ("write", {"text": 'two\nlines, "}} and {"name": 1}', "note": "true"}),
    ]
    for name, arguments in calls:
        text = f"{THOUGHT}So. {say(name, **arguments)}"
        assert turn.accepts(text)
        assert turn.rules.read(turn.turn_state, text)[1] == [Call(name, arguments)]
        assert turn.rules.read(turn.turn_state, text[:-1])[1] == [None]
    assert not turn.accepts(say("draw", color="green", at={"x": 3}))
    assert not turn.accepts(say("draw", color="red", at={"x": 3}, code="z"))
    assert turn.accepts(f"{say('add', a=1, b=2)}\n{say('add', a=3, b=4)}") == (style != "llama3")


@pytest.mark.parametrize("style", WRITERS)
def test_whatever_a_required_turn_allows_is_a_valid_call(rules, style):
    tools, rng = make_tools([add, draw]), random.Random(0)
    turn = rules("required", "closed", tools=tools, call_format=style)
    for _ in range(15):
        cursor, tokens = turn.grammars.cursor(turn.constraint), []
        while tokens[-1:] != [2]:
            mask = cursor.mask()
            tokens.append(rng.choice([t for t in range(turn.chat.vocab_size) if allows(mask, t)]))
            cursor.commit(tokens[-1:])
        calls = turn.rules.read(turn.turn_state, turn.chat.decode(tokens[:-1]))[1]
        assert calls
        assert not any(
            violations(tools[name].parameters, arguments) for name, arguments, _ in calls
        )


def test_an_argument_or_an_answer_may_spell_a_call(rules):
    whole = hermes("write", text="<tool_call></tool_call>")
    expected, turn = Call("write", {"text": "<tool_call></tool_call>"}), rules("auto")
    assert turn.read(f"So {whole} and {whole[:20]}")[1] == [expected, None]
    turn = rules("auto", answer_schema={"type": "string"})
    assert turn.rules.read(turn.turn_state, f'{THOUGHT}"<tool_call>"') == ('"<tool_call>"', [])


def test_a_long_limit_on_reasoning_holds_and_costs_no_lexer_states(chat):
    words = random.Random(0).choices(["so ", "think ", "well, ", "</thin ", "now.\n"], k=9000)
    turn = Rules(chat, "llguidance", "none", "open", {}, max_reasoning_chars=30_000)

    def allows_thought(length):
        tokens = [*chat.encode(f"{''.join(words)[:length]}</think>\n\nHi"), 2]
        with suppress(RolloutError):
            return bool(turn.grammars.audit(turn.constraint, tokens))
        return False

    assert list(filterfalse(allows_thought, [*range(248, 262), 30_000])) == []
    assert not allows_thought(30_600)


@pytest.mark.parametrize(
    ("parser", "problem"), [(None, "no reasoning parser"), ("hunyuan", "masks are unknown")]
)
def test_the_parser_route_needs_a_parser_whose_masks_are_known(chat, parser, problem):
    known = Rules(chat, "xgrammar", "required", "open", TOOLS, boundary="parser")
    engine = ServerInfo(url="u", version="1.0.1", max_req_input_len=99, reasoning_parser=parser)
    with pytest.raises(TaskError, match=f"{problem}. Start it with --reasoning-parser qwen3"):
        known.rules.constraint(known.turn_state, engine)
