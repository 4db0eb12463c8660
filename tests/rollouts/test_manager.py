"""Episodes on a real engine."""

import asyncio
import json
import re
from typing import Literal

import pytest
import torch

from rollout import Prompt, RolloutError, RolloutManager, Status, TaskError, ToolCall
from rollout.chat.chat_template import ChatTemplate
from rollout.metrics import counts_by_engine, fleet_accept_metrics
from specroll.trainer.batch import Batch
from specroll.trainer.packing import HuggingFacePacker
from tests.support import task
from tests.support.episodes import FREE, PROMPTS, flat, metrics_of, play
from tests.support.runs import ROLLOUT
from tests.support.tiny import question


def test_an_episode_is_reasoning_a_call_its_result_and_an_answer(engine):
    groups, chat = play(engine), ChatTemplate(engine.tiny.model)

    assert [[e.prompt for e in group] for group in groups] == [[p] * 4 for p in PROMPTS]
    for episode in flat(groups):
        (call,) = episode.tool_calls
        assert call.valid
        assert call.result == str(call.arguments["a"] + call.arguments["b"])
        assert re.match(r"(?s)<think>.{0,30}</think>\n\n<tool_call>\n", episode.response)
        assert episode.reward == task.reward(episode)
        assert episode.weight_versions == ["default", "default"]
        response = episode.tokens[-episode.response_length :]
        given = [token for token, own in zip(response, episode.loss_mask, strict=True) if not own]
        glue = f"\n<|im_start|>tool\n{call.result}<|im_end|>\n<|im_start|>assistant\n"
        assert chat.decode(given) == glue
    assert Status.COMPLETED in {episode.status for episode in flat(groups)}


def test_the_grammar_keeps_calls_valid_when_the_model_is_nearly_random(engine):
    episodes = flat(play(engine, temperature=4.0, max_response_tokens=256))
    assert metrics_of(episodes, 1.0)["tools/valid_call_rate"] == 1.0


@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("temperature", [1.0, 1.7])
def test_trainer_log_probs_equal_the_engines_only_under_the_masks(
    engine, share_prefixes, temperature
):
    policy = engine.tiny.load()
    batch = Batch(
        play(engine, temperature=temperature),
        HuggingFacePacker(policy, share_prefixes),
        temperature,
    )
    for part in batch.split(5):
        with torch.no_grad():
            ours = part.log_probs(policy(**part.inputs).logits)
        torch.testing.assert_close(ours, part.rollout_log_probs, rtol=0, atol=1e-4)

    episode = batch.trajectories[0]
    at = torch.tensor(episode.sampled_positions)
    logits = policy(torch.tensor([episode.tokens])).logits[0, at - 1] / temperature
    unmasked = logits.log_softmax(-1)[range(len(at)), torch.tensor(episode.tokens)[at]]
    assert (unmasked - batch.split(1)[0].rollout_log_probs).abs().max() > 0.005


def test_auto_lets_the_model_choose_and_none_forbids_calls(engine):
    free = FREE | {"max_turns": 3}
    assert any(e.tool_calls for e in flat(play(engine, tool_choice="auto", **free)))
    for episode in flat(play(engine, tool_choice="none", **free)):
        assert not episode.tool_calls
        assert "<tool_call>" not in episode.response
    assert not any(e.tool_calls for e in flat(play(engine, tools=(), tool_choice="auto", **free)))


def test_a_required_call_that_is_cut_off_counts_as_invalid(engine):
    episodes = flat(play(engine, max_response_tokens=6))
    assert {(e.status, *e.tool_calls) for e in episodes} == {(Status.TRUNCATED, ToolCall())}
    assert metrics_of(episodes, 1.0)["tools/valid_call_rate"] == 0.0


def test_accept_length_is_missing_when_no_verify_step_ran(engine):
    episodes = flat(play(engine, max_response_tokens=1))
    assert fleet_accept_metrics(counts_by_engine(episodes), 3)["spec/accept_length"] is None


def test_tool_results_count_against_the_token_budget(engine):
    def add(a: task.Digit, b: task.Digit) -> str:
        """Add at length."""
        return "z" * 500

    for episode in flat(play(engine, tools=[add])):
        assert episode.status == Status.TRUNCATED
        assert episode.response_length <= ROLLOUT["max_response_tokens"]
        assert episode.tool_calls[0].valid


@pytest.mark.parametrize("value", [None, float("nan")])
def test_a_reward_that_is_no_number_stops_the_rollout(engine, value):
    with pytest.raises(RolloutError, match="reward function must return"):
        play(engine, reward=lambda episode: value)


def test_a_reward_that_is_cancelled_stops_the_rollout_and_drops_no_group(engine):
    async def reward(episode):
        raise asyncio.CancelledError

    with pytest.raises(RolloutError, match="CancelledError"):
        play(engine, reward=reward)


def test_a_reward_may_be_async(engine):
    async def reward(episode):
        await asyncio.sleep(0)
        return len(episode.answer)

    assert all(e.reward == len(e.answer) for e in flat(play(engine, reward=reward)))


def paint(color: Literal["red", "blue"], coats: task.Digit = 1) -> str:
    """Paint."""
    return color * coats


def test_a_named_tool_is_the_one_that_is_called(engine):
    episodes = flat(
        play(engine, tools=[task.add, paint], tool_choice="paint", max_response_tokens=200)
    )
    assert {(call.name, call.valid) for e in episodes for call in e.tool_calls} == {("paint", True)}
    with pytest.raises(TaskError, match=r"tool_choice is `pain`, but the tools are \['paint'\]"):
        play(engine, tools=[paint], tool_choice="pain")


def test_an_answer_meets_its_schema(engine):
    properties = {"sum": {"type": "integer", "minimum": 0, "maximum": 18}}
    schema = {"type": "object", "properties": properties, "required": ["sum"]}
    schema["additionalProperties"] = False
    for episode in flat(play(engine, answer_schema=schema, max_response_tokens=256)):
        assert episode.tool_calls[0].valid
        assert 0 <= json.loads(episode.answer)["sum"] <= 18


def test_a_prompt_brings_its_own_tools(engine):
    nines = {name: {"const": 9} for name in "ab"}
    parameters = {"type": "object", "properties": nines, "required": ["a", "b"]}
    parameters["additionalProperties"] = False  # or the model may add arguments of its own
    prompts = [
        Prompt(question(1, 2), "3", tools=tools)
        for tools in (
            ["paint"],
            [{"type": "function", "function": {"name": "add", "parameters": parameters}}],
            [{"name": "unwritten", "parameters": parameters}],
            ["absent"],
        )
    ]
    groups = play(
        engine, prompts, tools=[task.add, paint], samples_per_prompt=1, max_response_tokens=200
    )
    named, redefined, declared, unknown = flat(groups)

    assert named.tool_calls[0].name == "paint"
    assert redefined.tool_calls == [ToolCall("add", {"a": 9, "b": 9}, "18", valid=True)]
    assert declared.tool_calls == [ToolCall("unwritten", {"a": 9, "b": 9}, None, valid=True)]
    assert (declared.status, len(declared.turns)) == (Status.COMPLETED, 1)
    assert (unknown.status, unknown.reward) == (Status.FAILED, None)
    assert "names the tool absent" in str(unknown.error)


def test_the_context_budget_is_the_engines_unless_a_lower_one_is_set(engine):
    for episode in flat(play(engine, max_context_tokens=30)):
        assert (len(episode.tokens), episode.status) == (30, Status.TRUNCATED)

    prompts = [Prompt("7" * length, "") for length in (995, 1100)]  # the model has 1,024 positions
    tight, too_long = flat(play(engine, prompts, samples_per_prompt=1))
    assert tight.status == Status.TRUNCATED
    assert 1010 < len(tight.tokens) < 1024
    assert "leaves no room to answer" in str(too_long.error)
    batch = Batch([[tight], [too_long]], None, 1.0)
    assert (batch.groups, batch.failed) == ([[tight]], [too_long])


def test_the_parser_route_names_the_flag_that_the_engine_lacks(engine):
    with pytest.raises(TaskError, match="Start it with --reasoning-parser"):
        play(engine, boundary="parser", **FREE)


def test_a_url_is_checked(qwen3):
    with pytest.raises(TaskError, match="is not a URL"):
        asyncio.run(RolloutManager(qwen3.model).rollout(["localhost:30000"], PROMPTS))
