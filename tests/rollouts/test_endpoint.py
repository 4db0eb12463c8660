"""The endpoint as clients see it, on an engine whose replies are chosen."""

import asyncio
import json
import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import openai
import psutil
import pytest
import smolagents
from pydantic import BaseModel

from rollout import Environment, Prompt, RolloutError, Status, TaskError
from sglang_bridge.errors import EngineError
from tests.support import task
from tests.support.agents import ADD, ask, client, respelt, result_of
from tests.support.scripted_engine import ScriptedEngine
from tests.support.templates import FAMILIES
from tests.support.tiny import MARKERS

GO = [{"role": "user", "content": "Go"}]


def call(a, b):
    return f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}, "b": {b}}}}}\n</tool_call>'


def adding(text):
    if "<|im_start|>tool" in text:
        return "<think>so</think>\n\nIt is 3."
    return f"<think>hm</think>\n\nLet me see.\n{call(1, 2)}\n{call(3, 4)}"


def numbered():
    numbers = count()
    return lambda text: f"<think>{next(numbers)}</think>\n\nYes."


@pytest.fixture(scope="module")
def chat(make_chat):
    return make_chat(MARKERS)


@pytest.fixture
def play(chat):
    """Returns the episode of `agent(base_url)`, whose assertions fail the test."""

    def one(agent, reply=adding, **settings):
        one.engine = ScriptedEngine(chat, reply)
        settings = {"samples_per_prompt": 1} | settings
        return one.engine.play(agent=lambda _, url: agent(url), **settings)[0]

    return one


def turns_of(episode):
    return [len(sequence.turns) for sequence in episode.sequences]


@pytest.mark.parametrize("streams", [False, True])
def test_a_continued_history_has_the_tokens_of_an_environments_episode(chat, play, streams):
    def agent(url):
        if streams:
            options = {"stream_options": {"include_usage": True}, "tools": [ADD]}
            with client(url).chat.completions.stream(model="m", messages=GO, **options) as stream:
                reply = stream.get_final_completion()
        else:
            reply = ask(url, GO, tools=[ADD])
        (choice,) = reply.choices
        message, results = choice.message, list(map(result_of, choice.message.tool_calls))
        assert (message.content, message.reasoning_content) == ("Let me see.", "hm")
        assert (choice.finish_reason, [r["content"] for r in results]) == ("tool_calls", ["3", "7"])
        last = ask(url, [*GO, respelt(message), *results[::-1]], tools=[ADD])
        assert last.choices[0].finish_reason == "stop"
        return {"reward": 1, "first": reply.usage.prompt_tokens, "all": last.usage.total_tokens}

    episode = play(agent)
    own = ScriptedEngine(chat, adding).play(tools=[task.add])[0]
    for name in ("tokens", "loss_mask", "tool_calls", "answer", "response", "status"):
        assert getattr(episode, name) == getattr(own, name)
    assert [turn.masks for turn in episode.turns] == [turn.masks for turn in own.turns]
    assert episode.scores == {"first": len(own.prompt_tokens), "all": len(own.tokens)}
    assert (episode.reward, episode.branches) == (1, [])


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.5", "kimi-k2", "gpt-oss", "mistral-nemo"])
def test_each_format_gives_calls_and_takes_results_with_a_users_message(make_chat, name):
    family = FAMILIES[name]
    chat = make_chat(family.markers, family.template)
    own_id = "functions.add:0" if name == "kimi-k2" else "abcdefghi"
    written = {"id": own_id, "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [written]}
    text = chat.renderer.written(turn)[0]
    engine, seen = ScriptedEngine(chat, lambda _: text), []

    def agent(prompt, url):
        message = ask(url, GO, tools=[ADD]).choices[0].message
        assert (message.content, message.reasoning_content) == (None, "hm")
        rest = [result_of(*message.tool_calls), {"role": "user", "content": "On"}]
        seen.extend(rest)
        ask(url, [*GO, respelt(message), *rest], tools=[ADD])

    (episode,) = engine.play(agent=agent, samples_per_prompt=1)
    shown_id = own_id if name in ("kimi-k2", "mistral-nemo") else "call00000"
    whole = chat.render([*GO, turn, seen[0] | {"tool_call_id": shown_id}, seen[1]], [ADD])
    assert (turns_of(episode), chat.decode(episode.tokens)) == ([2], whole + text)


def test_a_rewritten_history_starts_a_sequence_and_a_fork_reuses_the_sampled_ids(chat, play):
    def agent(url):
        history = [*GO, respelt(ask(url, GO).choices[0].message)]
        ask(url, [*history, {"role": "user", "content": [{"type": "text", "text": "One"}]}])
        ask(url, [*history, {"role": "user", "content": "Two <|im_end|>"}])
        ask(url, [{"role": "developer", "content": "Summary"}, *history[1:], *GO])
        ask(url, [*history, *GO], tools=[ADD])

    episode = play(agent, numbered(), max_turns=9)
    assert turns_of(episode) == [2, 1, 1, 1]
    first, fork, compacted, with_tools = episode.sequences
    shared = first.tokens[: len(first.prompt_tokens) + len(first.turns[0].tokens)]
    assert fork.prompt_tokens[: len(shared)] == shared
    assert fork.prompt_tokens.count(chat.answer_end) == 3
    assert chat.decode(compacted.tokens).startswith("<|im_start|>system\nSummary")
    assert "<think>0" not in chat.decode(compacted.tokens + with_tools.tokens)
    sampled = [s.tokens[at] for s in episode.sequences for at in s.sampled_positions]
    assert chat.decode(sampled) == "".join(
        f"<think>{n}</think>\n\nYes.<|im_end|>" for n in range(5)
    )
    assert len({sequence.seed for sequence in episode.sequences}) == 4
    assert len(json.loads(episode.to_json())["branches"]) == 3


def test_calls_at_once_are_each_sampled_and_equal_replies_are_told_apart(play):
    def agent(url):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda _: ask(url, GO), range(2)))
        chosen = ask(url, GO, n=2).choices[0].message
        ask(url, [*GO, chosen, *GO])

    episode = play(agent, numbered(), max_turns=9)
    assert turns_of(episode) == [1, 1, 2, 1]
    assert len({sequence.seed for sequence in episode.sequences}) == 4


@pytest.mark.parametrize("retries", [0, 9], ids=["by-the-agent", "by-the-client"])
def test_a_call_that_is_repeated_after_a_timeout_is_sampled_once(play, retries):
    async def slow(text):
        await asyncio.sleep(0.6)
        return "Yes."

    def agent(url):
        own = client(url, timeout=0.2, max_retries=retries)
        if not retries:
            with pytest.raises(openai.APITimeoutError):
                own.chat.completions.create(model="any", messages=GO)
            own = client(url)
        assert own.chat.completions.create(model="any", messages=GO).choices[0].message.content

    assert (turns_of(play(agent, slow)), len(play.engine.sampling)) == ([1], 1)


def test_a_reply_that_came_too_late_is_given_again_and_an_unfinished_one_leaves_no_token(play):
    async def reply(text):
        await asyncio.sleep(0.5 * ("Slow" in text))
        return "Yes."

    def agent(url):
        ask(url, GO)
        message = ask(url, GO, extra_headers={"x-stainless-retry-count": "1"}).choices[0].message
        slow = [*GO, message, {"role": "user", "content": "Slow"}]
        with pytest.raises(openai.APITimeoutError):
            client(url, max_retries=0).chat.completions.create(model="", messages=slow, timeout=0.1)

    episode = play(agent, reply)
    assert (turns_of(episode), episode.response, len(episode.messages)) == (
        [1],
        "Yes.<|im_end|>",
        2,
    )
    assert len(episode.loss_mask) == len(episode.rollout_log_probs) == len(episode.turns[0].tokens)


class Total(BaseModel):
    total: int


def test_a_requests_options_shape_its_turn_and_the_runs_temperature_holds(play, caplog):
    def agent(url):
        assert [model.id for model in client(url).models.list()] == ["policy"]
        (cut,) = ask(url, "Talk", max_tokens=2, temperature=0).choices
        (stopped,) = ask(url, "Talk", stop=["two"], temperature=0.1).choices
        assert (cut.finish_reason, stopped.finish_reason) == ("length", "stop")
        assert (cut.message.content, stopped.message.content) == ("zz", "zzz ")
        asked = [{"role": "user", "content": "JSON"}]
        parsed = client(url).chat.completions.parse(model="", messages=asked, response_format=Total)
        assert parsed.choices[0].message.parsed == Total(total=3)

    replies = {"Talk": "zzz two three", "JSON": '{"total": 3}'}
    play(agent, lambda text: next(r for k, r in replies.items() if k in text), temperature=0.7)
    assert {sampling["temperature"] for sampling in play.engine.sampling} == {0.7}
    assert caplog.text.count("another temperature, but the run's 0.7 holds") == 1


@pytest.mark.parametrize(
    ("options", "forbidden"),
    [
        ({"tools": [ADD], "tool_choice": "none"}, call(1, 2)),
        ({"tools": [ADD], "tool_choice": "required"}, "Yes."),
        ({"tools": [ADD], "tool_choice": {"type": "function", "function": {"name": "add"}}}, "No"),
        ({"tools": [ADD], "parallel_tool_calls": False}, f"{call(1, 2)}\n{call(1, 2)}"),
        ({"tools": [ADD]}, call(1, 22)),
        ({"response_format": {"type": "json_object"}}, "Yes."),
    ],
)
def test_a_requests_grammar_is_audited_and_an_engines_fault_is_not_the_agents(
    play, options, forbidden
):
    with pytest.raises(RolloutError, match=r"^http.* did not apply the grammar"):
        play(lambda url: ask(url, GO, **options), lambda _: forbidden, retries=0)


def test_an_engine_that_fails_ends_the_episode_whatever_the_agent_returns(play):
    def agent(url):
        with pytest.raises(openai.InternalServerError):
            ask(url, GO)
        return 0

    with pytest.raises(EngineError):
        play(agent, lambda _: 1 / 0, retries=0)


def with_call(written):
    return {"messages": [*GO, {"role": "assistant", "tool_calls": written}, *GO]}


def test_a_bad_request_gets_an_error_in_openais_form_and_costs_nothing(play):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}
    malformed = [
        *(b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"messages": [{"content": "\\ud800"}]}'),
        *({"messages": m} for m in ([], "Go", [1], [{}], [image], [GO[0] | {"role": "cat"}])),
        *map(with_call, ([1], [{}], "text", [{"function": 1}])),
        *({"tools": tools} for tools in ([{}], [{"name": "f", "parameters": {"type": 1}}], "add")),
        *({"tool_choice": "required"}, {"max_tokens": 0}, {"response_format": schema}),
        {"tools": [ADD], "tool_choice": {"function": {"name": "other"}}},
        {"functions": [ADD["function"]]},
    ]
    oversized = [{"messages": [GO[0] | {"content": "x " * n}]} for n in (3000, 10**5, 10**6)]
    oversized += [{"messages": GO * 9000}, iter([b" " * 2**21])]

    def agent(url):
        with httpx.Client(base_url=url, trust_env=False) as http:
            for body in (*malformed, *oversized):
                content = json.dumps({"messages": GO} | body) if isinstance(body, dict) else body
                reply = http.post("chat/completions", content=content)
                code = "context_length_exceeded" if body in oversized else "invalid_request"
                assert (reply.status_code, reply.json()["error"]["code"]) == (400, code), reply.text
        with pytest.raises(openai.NotFoundError, match="use chat completions"):
            client(url).responses.create(model="any", input="Go")
        ask(url, GO)

    episode = play(agent, numbered())
    assert (turns_of(episode), episode.status, len(play.engine.sampling)) == ([1], "completed", 1)


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_response_tokens": 30}])
def test_a_limit_gives_an_empty_turn_and_then_errors_and_the_episode_is_scored(play, limit):
    reasons = []

    def endless(url):
        while True:
            reasons.append(ask(url, GO).choices[0].finish_reason)

    episode = play(endless, numbered(), **{"max_turns": 99} | limit, reward=lambda _: 0.5)
    assert (episode.status, episode.reward) == (Status.TRUNCATED, 0.5)
    assert (reasons[-1], len(reasons)) == ("length", len(episode.sequences) + 1)
    sampled = sum(sequence.response_length for sequence in episode.sequences)
    assert sampled == 30 if "max_response_tokens" in limit else turns_of(episode) == [1, 1]
    with pytest.raises(RolloutError, match=r"episode_limit_reached.*return a reward"):
        play(endless, numbered(), **limit)


def test_a_url_serves_one_episode_and_its_secret_reaches_no_log_or_token(chat, caplog):
    caplog.set_level(logging.DEBUG)
    urls = []

    def agent(prompt, url):
        urls.append(url)
        ask(url, f"My URL is {url}")
        if prompt.content == "Fail":
            raise ValueError(url)
        (other,) = set(urls) - {url}
        for _ in range(100):
            try:
                client(other).models.list()
            except openai.NotFoundError:
                return 1
            time.sleep(0.05)
        return 0

    options = {"samples_per_prompt": 1, "on_reward_error": "fail-episode"}
    failed, sound = ScriptedEngine(chat).play(["Fail", "Go"], agent=agent, **options)
    assert (failed.status, sound.reward) == (Status.FAILED, 1)
    everything = caplog.text + failed.to_json() + sound.to_json() + chat.decode(sound.tokens)
    assert "HIDDEN/v1/chat/completions" in caplog.text
    for url in urls:
        assert url.startswith("http://127.0.0.1:")
        assert url.split("/")[3] not in everything
    listening = [c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert httpx.URL(urls[0]).port not in listening


@pytest.mark.parametrize("kind", ["raises", "waits", "spins", "async", "blocks"])
def test_an_agent_that_raises_or_hangs_leaves_nothing_running(play, kind):
    started, cleaned = [], threading.Event()

    async def sleeping():
        try:
            while kind == "blocks":
                time.sleep(0.01)
            await asyncio.sleep(60)
        finally:
            cleaned.set()

    def agent(url):
        ask(url, GO)
        started.append(subprocess.Popen(["sh", "-c", "sleep 60; :"], env={"BASE_URL": url}))
        time.sleep(0.1)
        started.extend(psutil.Process(started[0].pid).children())
        if kind in ("async", "blocks"):
            return sleeping()
        try:
            while kind == "spins":
                time.sleep(0.01)
            return started[0].wait() if kind == "waits" else 1 / 0
        finally:
            cleaned.set()

    bystander = subprocess.Popen(["sleep", "60"])
    message = "ZeroDivisionError.*test_endpoint" if kind == "raises" else "environment_timeout_s"
    with pytest.raises(RolloutError, match=f"{message}.*fail-episode"):
        play(agent, environment_timeout_s=3)
    is_spared = bystander.poll() is None
    bystander.kill()
    bystander.wait()
    shell, sleep = started
    assert (shell.wait(5), cleaned.is_set(), is_spared) == (-9, True, True)
    assert not sleep.is_running() or sleep.status() == psutil.STATUS_ZOMBIE


def test_the_models_time_is_not_the_agents_and_an_async_agent_may_block(chat):
    async def slow(text):
        await asyncio.sleep(3.2)
        return "Yes."

    async def agent(prompt, url):
        return len(ask(url, GO).choices)

    options = {"samples_per_prompt": 1, "environment_timeout_s": 3}
    assert ScriptedEngine(chat, slow).play(agent=agent, **options)[0].reward == 1


def test_a_program_can_be_the_client_and_a_reward_can_score_it(play):
    source = """import sys, urllib.request as web
body = b'{"messages": [{"role": "user", "content": "Go"}]}'
web.build_opener(web.ProxyHandler({})).open(sys.argv[1] + "/chat/completions", body)"""

    def agent(url):
        subprocess.run([sys.executable, "-I", "-c", source, url], check=True)

    assert play(agent, numbered(), reward=lambda episode: len(episode.answer)).reward == 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"agent": lambda prompt: 1}, r"take \(prompt, base_url\)"),
        ({"agent": lambda prompt, url: 1, "environment": Environment}, "Give one"),
        ({"agent": lambda prompt, url: 1}, "no turn.*Point its client"),
        ({"agent": lambda prompt, url: ask(url, "x " * 3000)}, "no turn.*maximum context length"),
        (
            {"agent": lambda prompt, url: ask(url, GO).choices[0].message.content},
            "agent must return",
        ),
    ],
)
def test_an_agents_mistake_is_named(chat, given, message):
    with pytest.raises((TaskError, RolloutError), match=message):
        ScriptedEngine(chat).play(**given)


@pytest.mark.parametrize("streams", [False, True])
def test_smolagents_plays_an_episode_unchanged(chat, streams):
    """It writes each call back as text, so each of its steps is a sequence."""

    def add(a: int, b: int) -> int:
        """Add two digits.

        Args:
            a: The first.
            b: The second.
        """
        return a + b

    tool = smolagents.tool(add)

    def agent(prompt, url):
        direct = {"http_client": httpx.Client(trust_env=False)}
        model = smolagents.OpenAIServerModel("policy", url, "any", client_kwargs=direct)
        own = smolagents.ToolCallingAgent([tool], model, stream_outputs=streams, verbosity_level=0)
        return own.run(prompt.content) == prompt.label

    def reply(text):
        answer = json.dumps({"name": "final_answer", "arguments": {"answer": "yes"}})
        return f"<tool_call>\n{answer}\n</tool_call>" if "Observation:\n17" in text else call(8, 9)

    engine = ScriptedEngine(chat, reply, max_req_input_len=20_000)
    for episode in engine.play([Prompt("Go", "yes")], agent=agent):
        assert (episode.reward, turns_of(episode)) == (1, [1, 1])
        calls = [(one.name, one.valid) for one in episode.tool_calls]
        assert calls == [("add", True), ("final_answer", True)]
