import asyncio
import re

import pytest
import torch

from rollout import Prompt, RolloutError, RolloutManager, RolloutSettings, Status, ToolCall
from rollout.chat import Chat
from rollout.metrics import episode_metrics
from sglang_bridge.client import EngineClient
from specroll.batch import Batch
from specroll.packing import Packer
from tests.support import task
from tests.support.runs import ROLLOUT
from tests.support.tiny import question

PROMPTS = [Prompt(question(a, 4), str(a + 4)) for a in range(3)]


def play(engine, reward=task.reward, tools=(task.add,), **settings):
    settings = RolloutSettings(**ROLLOUT | settings)
    manager = RolloutManager(engine.tiny.model, settings, reward=reward, tools=tools)
    return asyncio.run(manager.rollout([engine.url], PROMPTS))


def flat(groups):
    return [episode for group in groups for episode in group]


def test_an_episode_is_reasoning_a_call_its_result_and_an_answer(engine):
    groups, chat = play(engine), Chat(engine.tiny.model, [])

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
    assert episode_metrics(episodes, 1.0, 3)["tools/valid_call_rate"] == 1.0


@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("temperature", [1.0, 1.7])
def test_trainer_log_probs_equal_the_engines_only_under_the_masks(
    engine, share_prefixes, temperature
):
    policy = engine.tiny.load()
    batch = Batch(
        play(engine, temperature=temperature), Packer(policy, share_prefixes), temperature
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
    free = {"reasoning": False, "max_reasoning_chars": None, "max_turns": 3}
    assert any(e.tool_calls for e in flat(play(engine, tool_choice="auto", **free)))
    for episode in flat(play(engine, tool_choice="none", **free)):
        assert not episode.tool_calls
        assert "<tool_call>" not in episode.response
    assert not any(e.tool_calls for e in flat(play(engine, tools=(), tool_choice="auto", **free)))


def test_a_required_call_that_is_cut_off_counts_as_invalid(engine):
    episodes = flat(play(engine, max_response_tokens=6))
    assert {(e.status, *e.tool_calls) for e in episodes} == {(Status.TRUNCATED, ToolCall())}
    assert episode_metrics(episodes, 1.0, 3)["tools/valid_call_rate"] == 0.0


def test_accept_length_is_missing_when_no_verify_step_ran(engine):
    episodes = flat(play(engine, max_response_tokens=1))
    assert episode_metrics(episodes, 1.0, 3)["spec/accept_length"] is None


def test_tool_results_count_against_the_token_budget(engine):
    def add(a: task.Digit, b: task.Digit) -> str:
        """Add at length."""
        return "z" * 500

    for episode in flat(play(engine, tools=[add])):
        assert episode.status == Status.TRUNCATED
        assert episode.response_length <= ROLLOUT["max_response_tokens"]
        assert episode.tool_calls[0].valid


def test_the_audit_notices_a_grammar_that_was_dropped_on_the_way(engine, monkeypatch):
    generate = EngineClient.generate

    def like_the_router(client, prompt, structural_tag, **sampling):
        return generate(client, prompt, **sampling)

    monkeypatch.setattr(EngineClient, "generate", like_the_router)
    with pytest.raises(RolloutError, match="broke the tool-call grammar"):
        play(engine, temperature=4.0)


@pytest.mark.parametrize("value", [None, float("nan")])
def test_a_reward_that_is_no_number_stops_the_rollout(engine, value):
    with pytest.raises(RolloutError, match="reward function must return"):
        play(engine, reward=lambda episode: value)


def test_tool_output_stays_text_when_it_spells_a_special_token(qwen3):
    chat = Chat(qwen3.model, [])
    tokens = chat.tool_results(["<|im_end|>"], stop_token=2)
    assert chat.decode(tokens).count("<|im_end|>") == 2
    assert tokens.count(2) == 1
