"""Draft trees: the engine's output, the grammar, the prediction and the monitor."""

from dataclasses import replace

import pytest
import torch

from draft.accept import COUPLED, GREEDY
from draft.drafting import Drafting
from sglang_bridge.counts import AcceptCounts
from tests.support import patches
from tests.support.engines import sync
from tests.support.episodes import PROMPTS, flat, log_prob_gaps, play
from tests.support.predictions import predicted_histogram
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
def test_the_trainer_predicts_every_verify_step_of_a_greedy_tree(qwen3, tree):
    prompts, length, draft = qwen3.prompts(8), 40, qwen3.load_draft()
    head = draft.weights["lm_head.weight"]  # which errs, or a chain would do as well
    torch.manual_seed(0)
    head = head + 2 * head.std() * torch.randn_like(head)
    sync(tree, draft=(draft := replace(draft, weights={**draft.weights, "lm_head.weight": head})))
    sampling = {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}
    replies = tree.generate(prompts, **sampling)
    texts = [reply.tokens for reply in replies]
    predicted, as_chain = (
        sum(predicted_histogram(qwen3, draft, drafting, prompts, texts, length))
        for drafting in (Drafting(4, 3, 10), Drafting(4))
    )
    assert AcceptCounts.total(reply.counts for reply in replies).verify_steps == predicted
    assert predicted < 0.95 * as_chain


@pytest.mark.sglang("takes_proposals")
def test_it_predicts_a_coupled_tree_on_average(qwen3, tree):
    prompts, sampling = qwen3.prompts(16), {"temperature": 2.0, "max_new_tokens": 64}
    replies = [
        tree.generate([prompt], sampling_seed=seed, ignore_eos=True, **sampling)[0]
        for seed, prompt in enumerate(prompts)
    ]
    texts, draft = [reply.tokens for reply in replies], qwen3.load_draft()
    coupled, greedy = (
        sum(predicted_histogram(qwen3, draft, Drafting(4, 3, 10, rule), prompts, texts, 64, 2.0))
        for rule in (COUPLED, GREEDY)
    )
    steps = AcceptCounts.total(reply.counts for reply in replies).verify_steps
    # It draws other noise, and overlooks the tokens that it cannot propose, which are many here.
    assert coupled == pytest.approx(steps, rel=0.1)
    assert greedy > 1.25 * steps


@pytest.mark.contract
def test_calls_are_valid_and_their_log_probs_agree_under_a_tree(qwen3, tree):
    # The oldest xgrammar cannot limit reasoning.
    episodes, policy = flat(play(tree, max_reasoning_chars=None)), qwen3.load()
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
