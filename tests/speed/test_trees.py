"""Draft trees: the engine's output, the grammar, the prediction and the monitor."""

import asyncio

import pytest

from draft.drafting import Drafting
from rollout import RolloutManager
from rollout.settings import EvaluationSettings
from sglang_bridge.counts import AcceptCounts
from tests.support import patches, task
from tests.support.episodes import PROMPTS, flat, log_prob_gaps
from tests.support.predictions import predicted_histogram
from tests.support.runs import ROLLOUT
from tests.support.sampling import sampling_p_value
from tests.support.tiny import log_probs

TREE = {"draft_steps": 4, "draft_topk": 3, "draft_tokens": 10}


@pytest.fixture
def tree(qwen3, shared_engine):
    return shared_engine(qwen3, **TREE)


@pytest.mark.contract
def test_greedy_output_and_its_log_probs_are_those_without_a_tree(qwen3, tree, shared_engine):
    replies, model = tree.greedy(48), qwen3.load()
    plain = shared_engine(qwen3, draft=None).greedy(48)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain]
    for prompt, reply in zip(qwen3.prompts(), replies, strict=True):
        assert reply.log_probs == pytest.approx(log_probs(model, prompt, reply.tokens), abs=1e-4)


@pytest.mark.contract
def test_the_trainer_predicts_every_verify_step_of_a_tree(qwen3, tree):
    prompts, length = qwen3.prompts(8), 40
    sampling = {"temperature": 1.5, "max_new_tokens": length, "ignore_eos": True}
    replies = tree.generate(prompts, **sampling)
    texts = [reply.tokens for reply in replies]
    predicted, as_chain = (
        sum(predicted_histogram(qwen3, qwen3.load_draft(), drafting, prompts, texts, length))
        for drafting in (Drafting(4, 3, 10), Drafting(4))
    )
    assert AcceptCounts.total(reply.counts for reply in replies).verify_steps == predicted
    assert predicted < 0.95 * as_chain


# Sampled reasoning may never end, and the oldest xgrammar cannot cut it short.
UNLIMITED = {"max_reasoning_chars": None}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="sampled reasoning"),
        pytest.param(UNLIMITED | {"temperature": 0}, id="greedy", marks=pytest.mark.contract),
        pytest.param(UNLIMITED | {"reasoning": "none"}, id="sampled", marks=pytest.mark.contract),
    ],
)
def test_calls_are_valid_and_their_log_probs_agree_under_a_tree(qwen3, tree, options):
    settings = EvaluationSettings(**ROLLOUT | options)
    manager = RolloutManager(qwen3.model, settings, reward=task.reward, tools=[task.add])
    episodes, policy = flat(asyncio.run(manager.rollout([tree.url], PROMPTS))), qwen3.load()
    assert [[call.valid for call in episode.tool_calls] for episode in episodes] == [[True]] * 12
    assert max(log_prob_gaps(policy, episode)[0].max() for episode in episodes) < 1e-3


def test_a_session_trains_for_a_tree_and_expects_its_accept_length(qwen3, tree, join):
    policy = qwen3.load()
    with join(tree, policy=policy) as session:
        batch = session.rollout(PROMPTS)
        with session.capture(batch):
            policy(**batch.split(12)[0].inputs)
        row = session.sync()
    assert (row["health/alarms"], row["draft/updates"]) == (0, 2)
    assert row["spec/probe_accept_length"] == row["spec/expected_accept_length"] > 2
    assert row["spec/accept_rate_pos/4"] > 0


@pytest.mark.contract
@pytest.mark.parametrize("is_exact", [True, False])
def test_a_tree_samples_the_policy_unless_exact_sampling_is_off(qwen3, start_engine, is_exact):
    engine = start_engine(qwen3, setup=None if is_exact else patches.sample_greedily, **TREE)
    p_value = sampling_p_value(engine, 1.0, requests=20)
    assert p_value > 0.001 if is_exact else p_value < 1e-9
