"""Speculation never changes what is sampled."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from sglang_bridge.counts import AcceptCounts
from tests.support import patches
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


def uniformity(quantiles, bins):
    return chisquare(np.histogram(np.minimum(quantiles, 1), bins=bins, range=(0, 1))[0]).pvalue


def sampling_p_value(engine, temperature, top_k=-1, requests=10):
    """Each token's randomised quantile under Hugging Face's distribution must be uniform."""
    model, jitter = engine.tiny.load(), np.random.default_rng(0)
    quantiles, open_choices, counts = [], [], []
    sampling = {"temperature": temperature, "top_k": top_k, "max_new_tokens": 64}
    # One at a time, so that the engine's seed alone decides the draws.
    for prompt in engine.tiny.prompts(requests):
        (reply,) = engine.generate([prompt], ignore_eos=True, **sampling)
        counts.append(reply.counts)
        logits = sampled_logits(model, prompt, reply.tokens).double() / temperature
        if top_k > 0:
            logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
        # The first token comes from the prefill, which is not speculative.
        for probs, token in zip(logits.softmax(-1)[1:], reply.tokens[1:], strict=True):
            likelier = probs[probs > probs[token]].sum()
            quantiles.append(float(likelier + jitter.random() * probs[token]))
            if probs.max() < 0.9:
                open_choices.append(quantiles[-1])
    assert AcceptCounts.total(counts).accept_length > 1.3
    # Most tokens are all but certain, and would hide a bias among the rest.
    return min(uniformity(quantiles, bins=20), uniformity(open_choices, bins=10))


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


@pytest.mark.essential
def test_the_same_check_fails_with_exact_sampling_switched_off(qwen3, start_engine):
    assert sampling_p_value(start_engine(qwen3, setup=patches.sample_greedily), 1.0) < 1e-9
