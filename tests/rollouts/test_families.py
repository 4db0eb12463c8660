"""Each family's turns, as its template writes them, are allowed, read back and continued."""

import asyncio
import json
import shutil
from dataclasses import replace
from typing import Literal

import pytest

from rollout import CallFormat, RolloutSettings, Status, TaskError
from rollout.chat.rendering import calling
from rollout.tools.tool import make_tools
from tests.support import task
from tests.support.episodes import PROMPTS, flat, log_prob_gaps, manager_for
from tests.support.grammars import BACKENDS, Rules
from tests.support.templates import FAMILIES, JSON, NAME, Family
from tests.support.tiny import CHAT_TEMPLATE

pytestmark = pytest.mark.contract


def search(
    text: str, exact: bool, near: list[str], kind: Literal["a", "b"], page: int | None
) -> str:
    """Searches."""


def wait() -> str:
    """Waits."""


TOOLS = make_tools([search, wait])
DEFINITIONS = [tool.definition for tool in TOOLS.values()]
ARGUMENTS = {"text": 'é "1"\n<b>', "exact": True, "near": ["x"], "kind": "b", "page": None}
USER = {"role": "user", "content": "Look."}
IDS = {
    "kimi-k2": "functions.{}:{}",
    "kimi-k3": "{2}",
    "mistral-3.2": "abcdefg{1:02d}",
    "mistral-nemo": "abcdefg{1:02d}",
}


def turn_of(chat, reply):
    """Returns the text of a reply after the template's prompt, and the token that ends it."""
    prompt = chat.render([USER], DEFINITIONS)
    whole = chat.render(
        [USER, reply | {"reasoning_content": "So."}], DEFINITIONS, opens_a_turn=False
    )
    end = chat.encode(whole)[-1]
    return whole.removeprefix(prompt).removesuffix(chat.decode([end])), end


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_own_turns_work(make_chat, name, has_tokens, backend):
    family = FAMILIES[name]
    # With its markers as text, its config also lacks the ends of its turns.
    added, eos = (family.markers, list(family.ends)) if has_tokens else (family.ends, 0)
    chat = make_chat(added, family.template, eos)
    prompt = chat.prompt([USER], DEFINITIONS)
    state = chat.reasoning_after(prompt).value
    free, forced, last = (
        Rules(chat, backend, c, state, TOOLS) for c in ("auto", "required", "none")
    )
    assert (free.forms.syntax.name, state) == (family.format, "open" if family.opened else "absent")

    calls = [("search", ARGUMENTS), ("wait", {})][: 1 if family.between is None else 2]
    calls = [
        (*c, (name in IDS and IDS[name].format(c[0], n, n + 1)) or None)
        for n, c in enumerate(calls)
    ]
    text, end = turn_of(chat, message := calling(calls))
    assert [turn.accepts(text, end) for turn in (free, forced, last)] == [True, True, False]
    assert json.dumps(free.read(text)[1], sort_keys=True) == json.dumps(calls, sort_keys=True)
    assert free.read(text.rstrip()[:-2])[1][-1] is None
    assert not free.accepts(text.replace("search", "other"), end)
    assert not free.accepts(text, 0)

    answer, answer_end = turn_of(chat, {"role": "assistant", "content": "Found."})
    assert [turn.accepts(answer, answer_end) for turn in (free, forced, last)] == [
        True,
        False,
        True,
    ]
    assert free.read(answer) == ("Found.", [])

    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "7"} for c in message["tool_calls"]
    ]
    whole = chat.render([USER, message | {"reasoning_content": "So."}, *results], DEFINITIONS)
    names, _, ids = zip(*calls, strict=True)
    glue = chat.tool_results([(one, "7") for one in names], DEFINITIONS, after=end, ids=ids)
    assert chat.decode(prompt) + text + chat.decode([end, *glue]) == whole


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.parser])
def test_sglangs_parser_reads_what_the_grammar_allows(make_chat, name):
    from random import Random

    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    family, tools = FAMILIES[name], make_tools([task.add])
    if family.parser not in FunctionCallParser.ToolCallParserEnum:
        pytest.skip("this SGLang has no parser for the family")
    chat = make_chat(family.markers, family.template, [*family.ends, "<|im_end|>"])
    turn = Rules(chat, "xgrammar", "required", "closed", tools, parallel_calls=False)
    text = turn.sample(Random(0))
    parser = FunctionCallParser([Tool(**tools["add"].definition)], family.parser)
    theirs = [(call.name, json.loads(call.parameters)) for call in parser.parse_non_stream(text)[1]]
    assert theirs == [call[:2] for call in turn.read(text)[1]] != []


@pytest.mark.parametrize("backend", BACKENDS)
def test_gpt_oss_may_write_what_its_template_does_not(make_chat, backend):
    family = FAMILIES["gpt-oss"]
    chat = make_chat([*family.markers, "<|constrain|>"], family.template, list(family.ends))
    turn = Rules(chat, backend, "auto", "absent", make_tools([task.add]))
    text = (
        "<|channel|>commentary<|message|>I add.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1,"b":2}'
    )
    assert turn.accepts(text, chat.call_end)
    assert [call[:2] for call in turn.read(text)[1]] == [("add", {"a": 1, "b": 2})]


def test_an_end_that_announces_results_is_never_left_out(make_chat):
    family = FAMILIES["glm-4.5"]
    chat = make_chat(family.markers, family.template, list(family.ends))
    glue = chat.tool_results([("wait", "7")], DEFINITIONS, after=chat.answer_end)
    assert glue[0] == chat.call_end != chat.answer_end


def test_an_unknown_format_is_refused_until_it_is_described(make_chat):
    chat = make_chat(template=Family("", f"[CALL]{NAME}[WITH]{JSON}").template)
    with pytest.raises(TaskError, match=r"no known format: '\[CALL\].*Set rollout.call_format"):
        Rules(chat, "xgrammar", "auto", tools=TOOLS)
    assert Rules(chat, "xgrammar", "none", answer_schema={"type": "null"}).accepts("null")

    described = {"trigger": "[CALL]", "call": "[CALL]$name[WITH]$arguments", "separator": ""}
    turn = Rules(chat, "xgrammar", "auto", tools=TOOLS, call_format=described)
    assert turn.accepts(text := "So. [CALL]wait[WITH]{}[CALL]wait[WITH]{}")
    assert [call.name for call in turn.read(text)[1]] == ["wait", "wait"]
    settings = turn.forms.settings
    assert RolloutSettings(**settings.model_dump(mode="json")) == settings
    with pytest.raises(ValueError, match=r"needs \$name"):
        CallFormat(trigger="[", call="[$arguments]")


@pytest.mark.parametrize(
    ("prompt", "found"),
    [
        ("", "hermes"),
        ("{{ tools | tojson }} Write <|tool_call|> and a list.", "granite-3"),
        ("{{ tools | tojson }} Write <tool_call><function=f><parameter=x>.", "qwen3-coder"),
        ("{{ tools | tojson }}", None),
    ],
)
def test_a_template_that_writes_no_calls_may_describe_them(make_chat, prompt, found):
    chat = make_chat(template=prompt + CHAT_TEMPLATE)
    if found:
        assert Rules(chat, "xgrammar", "auto", tools=TOOLS).forms.syntax.name == found
    else:
        with pytest.raises(TaskError, match="has tools, but shows no call"):
            Rules(chat, "xgrammar", "auto", tools=TOOLS)


def test_an_engine_ends_a_turn_with_the_templates_token(qwen3, start_engine, tmp_path):
    """As with a base model, neither the config nor the tokenizer has that token as its end."""
    base = replace(qwen3, model=shutil.copytree(qwen3.model, tmp_path / "base"))
    for file in ("config.json", "generation_config.json", "tokenizer_config.json"):
        fields = json.loads((base.model / file).read_text())
        change = {"eos_token": "<|pad|>"} if "tokenizer" in file else {"eos_token_id": 0}
        (base.model / file).write_text(json.dumps(fields | change))
    engine = start_engine(base, reproducible=True)
    manager = manager_for(base.model, max_reasoning_chars=None)  # which the oldest xgrammar lacks
    episodes = flat(asyncio.run(manager.rollout([engine.url], PROMPTS, seed=0)))
    turns = [episode.turns[0].tokens for episode in episodes]
    assert not any(2 in tokens[:-1] for tokens in turns)
    assert {tokens[-1] for tokens in turns} == {2}
    assert {episode.status for episode in episodes} == {Status.COMPLETED}
    assert max(log_prob_gaps(qwen3.load(), episode)[0].max() for episode in episodes) < 1e-3
