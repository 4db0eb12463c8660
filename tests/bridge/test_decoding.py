"""Speculation never changes what is sampled."""

import pytest

from sglang_bridge.counts import AcceptCounts
from tests.support import patches
from tests.support.sampling import sampling_p_value
from tests.support.tiny import log_probs, sampled_logits


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.contract), {"tensor_parallel": 2}],
    ids=["tp1", "tp2"],
)
def test_greedy_output_is_the_same_with_and_without_speculation(tiny, shared_engine, options):
    plain = shared_engine(tiny, draft=None).greedy(48)
    speculative = shared_engine(tiny, **options).greedy(48)

    assert [reply.tokens for reply in speculative] == [reply.tokens for reply in plain]
    assert AcceptCounts.total(reply.counts for reply in plain).accept_length is None
    assert AcceptCounts.total(reply.counts for reply in speculative).accept_length > 2
    model = tiny.load()
    for prompt, reply in zip(tiny.prompts(), speculative, strict=True):
        assert reply.tokens == sampled_logits(model, prompt, reply.tokens).argmax(-1).tolist()
        assert reply.log_probs == pytest.approx(log_probs(model, prompt, reply.tokens), abs=1e-4)


@pytest.mark.parametrize(
    ("temperature", "top_k", "tensor_parallel", "requests"),
    [
        pytest.param(1.0, -1, 1, 10, marks=[pytest.mark.contract, pytest.mark.essential]),
        (1.0, -1, 1, 40),
        (1.4, 3, 1, 40),
        (1.0, -1, 2, 10),
    ],
)
def test_sampled_output_follows_hugging_face_probabilities(
    qwen3, start_engine, temperature, top_k, tensor_parallel, requests
):
    engine = start_engine(qwen3, tensor_parallel=tensor_parallel)
    assert sampling_p_value(engine, temperature, top_k, requests) > 0.001


@pytest.mark.parametrize("limit", [{"top_p": 0.8}, {"min_p": 0.2}], ids=["top_p", "min_p"])
def test_truncated_sampling_follows_them_too(qwen3, start_engine, limit):
    assert sampling_p_value(start_engine(qwen3), 1.4, requests=20, **limit) > 0.001


@pytest.mark.parametrize("lookup", [True, False])
def test_so_does_the_greedy_rule(qwen3, start_engine, lookup):
    engine = start_engine(qwen3, rejection_sampling=False, lookup=lookup)
    assert sampling_p_value(engine, 1.0, requests=20) > 0.001


@pytest.mark.parametrize("rule", [pytest.param(None, marks=pytest.mark.essential), False])
def test_the_same_check_fails_with_exact_sampling_switched_off(qwen3, start_engine, rule):
    engine = start_engine(qwen3, rejection_sampling=rule, setup=patches.sample_greedily)
    assert sampling_p_value(engine, 1.0) < 1e-9
