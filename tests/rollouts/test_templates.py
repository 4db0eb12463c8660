"""What a chat template shows besides calls: its reasoning, its ends and its list of tools."""

import json
import logging
from importlib import import_module
from pathlib import Path

import pytest

from rollout import CallFormat, RolloutSettings, TaskError
from rollout.agent_loop import AgentLoop, AgentLoopConfig
from rollout.chat import tool_listing
from rollout.chat.chat_template import ChatTemplate, Reasoning
from rollout.chat.markers import Markers
from rollout.chat.rendering import calling
from rollout.data.prompts import Prompt
from rollout.tools.tool import make_tools
from tests.support.grammars import BACKENDS, Rules
from tests.support.task import add
from tests.support.templates import FAMILIES, tokens_in
from tests.support.tiny import CHAT_TEMPLATE, make_tokenizer

pytestmark = pytest.mark.contract

USER = {"role": "user", "content": "Go."}
TOOLS = make_tools([add])
DEFINITIONS = [TOOLS["add"].definition]
LISTING = "{% for t in tools %}{{ t.function.name }} {% endfor %}"


def template(before="", content="m.content", opening="", after=""):
    """The plain template, with more around an answer, and at the end of the prompt."""
    answer = f"{{% if m.role == 'assistant' %}}{before}{{{{ {content} }}}}{after}"
    text = CHAT_TEMPLATE.replace("{{ m.content }}", answer + "{% else %}{{ m.content }}{% endif %}")
    return text.replace("assistant\n{% endif %}", f"assistant\n{opening}{{% endif %}}")


def block(start, end, key="reasoning_content", otherwise="", when="true"):
    thought = f"{start}{{{{ m.{key} }}}}{end}"
    return f"{{% if m.{key} and {when} %}}{thought}{{% else %}}{otherwise}{{% endif %}}"


@pytest.mark.parametrize(
    ("source", "markers"),
    [
        (template(block("<|mull>\n", "\n<mull|>")), Markers("<|mull>", "<mull|>")),
        (template(block("Hm: ", " So: ", "thinking")), Markers("Hm:", "So:")),
        (template(block("<a>", "</a>"), opening="<a>"), Markers("<a>", "</a>")),
        (template(block("<a>", "</a>"), opening="<a></a>"), Markers("<a>", "</a>")),
        (template("<a>{{ m.reasoning }}</a>"), Markers("<a>", "</a>")),
        (template(block("<a>", "</a>", when="enable_thinking")), Markers("<a>", "</a>")),
        (template(block("<a>", "</a>", otherwise="</a>")), Markers("<a>", "</a>", skip="</a>")),
        (template(block("<a>", "</a>") + "<b>", after="</b>"), Markers("<a>", "</a>", "<b>")),
        (template(content="m.content.split('</a>')[-1]", opening="<a>"), Markers("<a>", "</a>")),
        (
            "Use <|begin_of_thought|> and <|end_of_thought|>." + CHAT_TEMPLATE,
            Markers("<|begin_of_thought|>", "<|end_of_thought|>"),
        ),
        ("Never write <think>." + template(block("[A]", "[/A]")), Markers("[A]", "[/A]")),
        (CHAT_TEMPLATE, Markers("<think>", "</think>")),
    ],
    ids=range(12),
)
def test_the_markers_of_reasoning_are_read_from_the_template(make_chat, source, markers):
    assert make_chat(template=source).markers == markers


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("added", [(), ("<a>", "</a>", "<b>", "</b>")], ids=["text", "tokens"])
@pytest.mark.parametrize(
    ("source", "turns"),
    [
        (template(block("<a>", "</a>", otherwise="</a>")), ["<a>So.</a>7", "</a>7"]),
        (template(block("<a>", "</a>") + "<b>", after="</b>"), ["<a>So.</a><b>7</b>", "<b>7</b>"]),
    ],
    ids=["skip", "wrapped"],
)
def test_an_answer_is_what_follows_reasoning_and_a_schema_allows_both(
    make_chat, source, turns, added, backend
):
    chat = make_chat(added, source)
    turn = Rules(chat, backend, "none", answer_schema={"type": "integer"})
    assert [(turn.accepts(text), turn.read(text)[0]) for text in turns] == [(True, "7")] * 2
    assert not turn.accepts(turns[0].replace("7", "x"))


@pytest.mark.parametrize(
    "source",
    [
        template(content="m.content.split('<so|>')[-1]"),
        template(opening="<|thinking|>"),
        template("{{ m.reasoning_content }}"),
    ],
    ids=range(3),
)
def test_markers_that_cannot_be_read_are_asked_for(make_chat, source):
    folder = make_chat(template=source).tokenizer.name_or_path
    with pytest.raises(TaskError, match=r"Set rollout\.reasoning_markers"):
        AgentLoop(AgentLoopConfig(folder, RolloutSettings(), []))
    settings = RolloutSettings(reasoning_markers=("<a>", "</a>"))
    assert AgentLoop(AgentLoopConfig(folder, settings, [])).chat.markers == Markers("<a>", "</a>")


@pytest.mark.parametrize(
    ("source", "last"),
    [
        (
            CHAT_TEMPLATE.replace(
                "<|im_end|>",
                "{{ '<|pad|>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}",
            ),
            "<|pad|>",
        ),
        (template(after="<|close|>"), "<|im_end|>"),
    ],
    ids=["another end in the history", "a closing tag before the end"],
)
def test_a_turn_that_is_answered_has_one_end(make_chat, source, last):
    chat = make_chat(["<|close|>"], source, [last])
    (end,) = chat.encode(last)
    following = "\n<|im_start|>{}\nGo.<|im_end|>\n<|im_start|>assistant\n"
    assert chat.decode(chat.next_messages([USER], (), after=end)) == following.format("user")
    assert chat.decode(chat.tool_results([("f", "Go.")], after=end)) == following.format("tool")
    unended = chat.decode(chat.next_messages([USER], (), after=chat.encode("x")[0]))
    assert unended == f"{chat.answer_tail}<|im_end|>{following.format('user')}"


def test_gpt_oss_keeps_the_end_that_it_sampled(make_chat):
    end = "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    chat = make_chat(["<|return|>", "<|end|>"], CHAT_TEMPLATE.replace("<|im_end|>", end), 0)
    glue = chat.next_messages([USER], (), after=chat.answer_end)
    assert chat.decode([chat.answer_end, *glue]).startswith("<|return|>\n<|im_start|>user")
    assert chat.encode("<|end|>")[0] not in chat.stop_tokens


def test_a_template_that_ends_only_several_calls_does_not_stop_inside_one(make_chat):
    family = FAMILIES["deepseek-v3.1"]
    closing = family.around[1] + family.ends[0]
    source = family.template.replace(closing, f"{{{{ '{closing}' if m.tool_calls[1:] }}}}")
    chat = make_chat(family.markers, source)
    assert chat.stop_tokens == {2}


def prompt_of(chat, prompt="Go.", **settings):
    config = AgentLoopConfig(chat.tokenizer.name_or_path, RolloutSettings(**settings), [add])
    (episode,) = AgentLoop(config).start(Prompt(prompt), 1)
    if episode.error:
        raise episode.error
    return chat.decode(episode.tokens)


def test_deepseeks_tools_are_added_as_its_model_card_says(make_chat):
    family = FAMILIES["deepseek-v3.1"]
    chat = make_chat(family.markers, family.template.removeprefix(LISTING))
    function = DEFINITIONS[0]["function"]
    listed = (
        "\n\n## Tools\nYou have access to the following tools:\n\n### add\n"
        f"Description: {function['description']}\n\n"
        f"Parameters: {json.dumps(function['parameters'])}\n\nIMPORTANT: "
    )
    assert prompt_of(chat).startswith(f"<|im_start|>system {listed}")
    told = prompt_of(chat, [{"role": "system", "content": "You can add."}, USER])
    assert told.startswith(f"<|im_start|>system You can add.{listed}")
    own = {"role": "system", "content": f"Call add after {family.around[0]}."}
    assert "## Tools" not in prompt_of(chat, preamble=[own])


@pytest.mark.parametrize(
    "listing", ["", LISTING.replace("in tools", "in tools if 'trial' in t.function.name")]
)
def test_a_prompt_that_names_no_tool_is_refused_until_it_does(make_chat, listing):
    chat = make_chat(template=FAMILIES["qwen3"].template.replace(LISTING, listing))
    with pytest.raises(TaskError, match=r"never names the tool add.*rollout\.preamble"):
        prompt_of(chat, "My address?")
    assert "Use add." in prompt_of(chat, preamble=[{"role": "system", "content": "Use add."}])


def test_a_described_format_may_list_the_tools(make_chat):
    style = CallFormat(trigger="@", call="@$name$arguments", listing=f"Tools: {LISTING}")
    assert "system\n\n\nTools: add " in prompt_of(make_chat(), call_format=style)


def test_a_model_without_a_format_of_its_own_gets_a_warning(make_chat, caplog):
    tool_listing._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        prompt_of(make_chat(), preamble=[{"role": "system", "content": "Use add."}])
        assert "rollout.preamble" not in caplog.text
        prompt_of(make_chat())
    assert "rollout.preamble" in caplog.text


def test_a_template_that_reads_only_parts_gets_them(make_chat):
    parts = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    chat = make_chat(template=CHAT_TEMPLATE.replace("{{ m.content }}", parts))
    assert chat.prompt([USER]) == make_chat().prompt([USER])


def without_template(folder, model_type, end, **options):
    tokens = ["<think>", "</think>", "<｜User｜>", "<｜Assistant｜>", "｜DSML｜", end]
    tokenizer = make_tokenizer([*tokens, *tokens_in(FAMILIES["kimi-k3"].template)])
    tokenizer.chat_template, tokenizer.eos_token = None, end
    tokenizer.save_pretrained(folder)
    config = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    if model_type == "kimi_k3":  # as SGLang's class wants it, which its import registers
        config = {"text_config": config}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **config}))
    return ChatTemplate(folder, options)


CALLS = calling([("add", {"a": 1, "b": {"c": ["é", None]}, "d": "2"}, None), ("add", {}, None)])
HISTORY = [
    {"role": "system", "content": "Be brief."},
    USER,
    {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."},
    USER,
    CALLS | {"reasoning_content": "So."},
    *({"role": "tool", "tool_call_id": c["id"], "content": "3"} for c in CALLS["tool_calls"]),
    {"role": "assistant", "content": "3.", "reasoning_content": "Then."},
]


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("version", ["v32", "v4"])
def test_deepseeks_prompts_are_sglangs(tmp_path, version, thinks):
    chat = without_template(
        tmp_path, f"deepseek_{version}", "<｜end▁of▁sentence｜>", thinking=thinks
    )
    turn = Rules(chat, "xgrammar", "auto", tools=TOOLS)
    assert turn.forms.syntax.name == f"deepseek-{version.replace('32', '3.2')}"
    state = chat.reasoning_after(chat.tool_results([("add", "3")], DEFINITIONS))
    assert state is (Reasoning.OPEN if thinks else Reasoning.CLOSED)
    from sglang.srt.entrypoints import openai

    # From 0.5.23, SGLang leaves V4 to a package that the tests do not install.
    if version == "v4" and not any(Path(openai.__path__[0]).glob("encoding_dsv4.py")):
        return
    encoder = import_module(f"{openai.__name__}.encoding_ds{version}")
    for length in (2, 4, 7, 8):
        for tools in (DEFINITIONS, []):
            messages = [HISTORY[0] | {"tools": tools}, *HISTORY[1:length]]
            theirs = encoder.encode_messages(messages, "thinking" if thinks else "chat")
            assert chat.render(HISTORY[:length], tools, opens_a_turn=length < 8) == theirs


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("thinks", [True, False])
def test_kimi_k3s_turns_are_allowed_read_and_continued(tmp_path, thinks, backend):
    chat = without_template(tmp_path, "kimi_k3", "<|end_of_msg|>", thinking=thinks)
    prompt, end = chat.prompt([USER], DEFINITIONS), chat.answer_end
    state = chat.reasoning_after(prompt).value
    turn = Rules(chat, backend, "auto", state, TOOLS)
    assert (turn.forms.syntax.name, state) == ("kimi-k3", "open" if thinks else "closed")
    calls = calling([("add", {"a": 1, "b": 2}, None)]) | {"content": "I add."}
    result = {"role": "tool", "content": "3"}
    for reply, following, glue in (
        (calls, result, chat.tool_results([("add", "3")], DEFINITIONS, after=end)),
        (HISTORY[-1], USER, chat.next_messages([USER], DEFINITIONS, after=end)),
    ):
        text = chat.renderer.written(reply)[0].removesuffix("<|end_of_msg|>")
        assert turn.accepts(text, end)
        whole = chat.render([USER, reply, following], DEFINITIONS)
        assert chat.decode(prompt) + text + chat.decode([end, *glue]) == whole
    assert turn.read(text) == ("3.", [])


def test_a_model_with_no_template_is_told_how_to_give_one(tmp_path):
    with pytest.raises(TaskError, match=r"no chat template.*chat_template_kwargs"):
        without_template(tmp_path, "llama", "<|im_end|>").prompt([USER])
    chat = without_template(tmp_path, "llama", "<|im_end|>", chat_template=CHAT_TEMPLATE)
    assert "Go." in chat.decode(chat.prompt([USER]))
