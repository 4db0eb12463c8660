"""Strict calls after reasoning, on real engines with EAGLE3."""

import asyncio
import json
from dataclasses import replace
from typing import Literal

import pytest
import torch

from rollout import Prompt
from rollout.chat.chat_template import ChatTemplate
from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from tests.support import patches
from tests.support.engines import sync
from tests.support.episodes import FREE, PROMPTS, flat, log_prob_gaps, manager_for, play
from tests.support.task import Digit
from tests.support.tiny import question

PARSER = ("--reasoning-parser", "qwen3")
ROUTES = {
    "tag": {"reasoning": "required", "max_reasoning_chars": None},
    "parser": FREE | {"boundary": "parser"},
}


def scale(value: Digit, unit: Literal["cm", "in"]) -> int:
    """A tool that the models have never seen, so only the grammar can make them call it."""
    return value


@pytest.fixture(params=["xgrammar", "llguidance"])
def engine(request, thinker, shared_engine):
    flags = ("--grammar-backend", request.param, *(PARSER if takes_a_parser(request.param) else ()))
    return shared_engine(thinker, setup=patches.log_verify_steps, extra_flags=flags)


def takes_a_parser(backend):
    return backend == "xgrammar" or versions.installed().guidance_takes_a_parser


@pytest.fixture(params=ROUTES)
def route(request, engine):
    if request.param == "parser" and "--reasoning-parser" not in engine.spec.extra_flags:
        pytest.skip("this SGLang cannot use llguidance with a reasoning parser")
    return request.param


def strict_calls(engine, route, count, **settings):
    prompts = [Prompt(question(i % 10, i // 10), "") for i in range(count)]
    declared = {"tools": [scale], "samples_per_prompt": 1, "temperature": 0.4}
    episodes = flat(play(engine, prompts, **declared | ROUTES[route] | settings))
    policy = engine.tiny.load()
    for episode in episodes:
        assert episode.response.startswith("<think>")
        assert [(call.name, call.valid) for call in episode.tool_calls] == [("scale", True)]
        assert bool(episode.turns[0].constraint.marker) == (route == "parser")
        masked, unmasked = log_prob_gaps(policy, episode, 0.4)
        assert masked.max() < 1e-3
        assert unmasked.max() > 1
    return episodes


def test_50_of_50_calls_are_valid_wherever_the_marker_lands(engine, route):
    (marker,), before = (
        ChatTemplate(engine.tiny.model).encode("</think>"),
        engine.log.stat().st_size,
    )
    for _ in range(5):  # where it lands is chance, and 50 episodes nearly always reach each slot
        assert len(strict_calls(engine, route, 50, max_response_tokens=96)) == 50
        lines = engine.log.read_bytes()[before:].decode().splitlines()
        steps = [json.loads(line[8:]) for line in lines if line.startswith("emitted ")]
        if len(slots := {step.index(marker) for step in steps if marker in step}) == 4:
            break
    assert slots == {0, 1, 2, 3}


@pytest.mark.essential
@pytest.mark.contract
@pytest.mark.parametrize("route", ["parser"], indirect=True)
def test_reasoning_is_masked_as_the_parser_masks_it(engine, route):
    """So hot that each token has a share, and one token more or less in a mask shows."""
    episodes = flat(play(engine, temperature=50.0, max_response_tokens=8, **ROUTES[route]))
    policy = engine.tiny.load()
    assert max(log_prob_gaps(policy, episode, 50.0)[0].max() for episode in episodes) < 1e-3


@pytest.mark.parametrize(
    "style", ["qwen3-coder", "llama3", "deepseek-v4", "gemma-4", "minimax-m3", "lfm2"]
)
def test_other_families_calls_are_valid(engine, style):
    strict_calls(engine, "tag", 6, call_format=style, max_response_tokens=400)


@pytest.mark.sglang("has_cpu_speculation")  # before that, a parser needs a one-token marker
def test_a_parser_finds_a_marker_of_several_tokens(qwen3, start_engine):
    episode, *_ = strict_calls(start_engine(qwen3, extra_flags=PARSER), "parser", 4)
    assert len(episode.turns[0].constraint.marker) > 1


def test_parallel_calls_get_their_results_in_order(engine):
    episodes = flat(
        play(
            engine,
            parallel_calls=True,
            temperature=20.0,
            max_response_tokens=320,
            samples_per_prompt=8,
        )
    )
    several = [e for e in episodes if len(e.tool_calls) > 1 and len(e.turns) == 2]
    assert several
    for episode in several:
        sums = [sum(call.arguments.values()) for call in episode.tool_calls]
        assert "".join(f"<|im_start|>tool\n{n}<|im_end|>\n" for n in sums) in episode.response


def interrupt_at(monkeypatch, cut):
    """The first reply is aborted where `cut` says, as a pause does it at a random place."""
    sample, pending = EngineClient.sample, [cut]

    async def aborted_once(client, prompt, **options):
        reply = await sample(client, prompt, **options)
        if not pending:
            return reply
        end = pending.pop()(reply.tokens)
        return replace(
            reply, tokens=reply.tokens[:end], log_probs=reply.log_probs[:end], aborted=True
        )

    monkeypatch.setattr(EngineClient, "sample", aborted_once)


@pytest.mark.essential
@pytest.mark.contract
@pytest.mark.parametrize(
    "cut", [lambda _: 2, lambda tokens: len(tokens) - 9], ids=["thought", "call"]
)
def test_an_aborted_turn_goes_on_under_its_grammar(engine, route, cut, monkeypatch):
    interrupt_at(monkeypatch, cut)
    (episode,) = strict_calls(engine, route, 1, max_response_tokens=80)
    first, second = episode.turns[0].spans
    assert 0 == first.start < first.stop == second.start < second.stop


def test_without_the_plugin_an_aborted_turn_starts_over(qwen3, start_engine, monkeypatch):
    engine = start_engine(qwen3, plugin=False)
    interrupt_at(monkeypatch, lambda tokens: len(tokens) - 9)
    (episode,) = strict_calls(engine, "tag", 1)
    assert len(episode.turns[0].spans) == 1


@pytest.mark.parametrize("pause", ["abort", "retract"])
def test_a_sync_in_mid_call_splits_the_turn_into_spans(qwen3, start_engine, pause):
    engine, old, new = start_engine(qwen3), qwen3.load(), qwen3.load()
    new.lm_head.weight.data *= 0.9
    texts = {name: {"type": "string", "pattern": "^[a-z]{100}$"} for name in "uvwxyz"}
    parameters = {"type": "object", "properties": texts, "required": list(texts)}
    parameters["additionalProperties"] = False  # or further arguments could use up the tokens
    prompt = Prompt(PROMPTS[0].content, "", tools=[{"name": "say", "parameters": parameters}])
    manager = manager_for(qwen3.model, samples_per_prompt=1, max_response_tokens=800)

    async def interrupted():
        playing = asyncio.create_task(manager.rollout([engine.url], [prompt]))
        while "Decode batch" not in engine.log.read_text():  # written after 40 steps
            assert not playing.done(), playing.result()
            await asyncio.sleep(0.01)
        if pause == "abort":  # as slime pauses
            await engine.client.post("pause_generation", {})
        await asyncio.to_thread(sync, engine, target=new, version=1)
        return await playing

    ((episode,),) = asyncio.run(interrupted())
    before, after = episode.spans
    assert (episode.weight_versions, episode.tool_calls[0].valid) == (["default", "1"], True)
    assert '{"u": "' in ChatTemplate(qwen3.model).decode(episode.turns[0].tokens[: before.stop])
    gaps = [log_prob_gaps(policy, episode)[0] for policy in (old, new)]
    assert torch.cat([gaps[0][: before.stop], gaps[1][after.start :]]).max() < 1e-3
    assert gaps[0][after.start :].max() > 0.01
