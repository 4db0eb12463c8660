"""A statistical test of what an engine samples."""

import numpy as np
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopPLogitsWarper

from sglang_bridge.counts import AcceptCounts
from tests.support.tiny import sampled_logits


def uniformity(quantiles, bins):
    return chisquare(np.histogram(np.minimum(quantiles, 1), bins=bins, range=(0, 1))[0]).pvalue


def sampling_p_value(engine, temperature, top_k=-1, requests=10, is_seeded=False, **limits):
    """Each token's randomised quantile under Hugging Face's distribution must be uniform."""
    model, jitter = engine.tiny.load(), np.random.default_rng(0)
    quantiles, open_choices, counts = [], [], []
    sampling = {"temperature": temperature, "top_k": top_k, "max_new_tokens": 64, **limits}
    # One at a time, so that the engine's seed alone decides the draws.
    for seed, prompt in enumerate(engine.tiny.prompts(requests)):
        sampling["sampling_seed"] = seed if is_seeded else None
        (reply,) = engine.generate([prompt], ignore_eos=True, **sampling)
        counts.append(reply.counts)
        logits = sampled_logits(model, prompt, reply.tokens).double() / temperature
        if top_k > 0:
            logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
        logits = TopPLogitsWarper(limits.get("top_p", 1))(None, logits)
        logits = MinPLogitsWarper(limits.get("min_p", 0))(None, logits)
        # The first token comes from the prefill, which is not speculative.
        for probs, token in zip(logits.softmax(-1)[1:], reply.tokens[1:], strict=True):
            likelier = probs[probs > probs[token]].sum()
            quantiles.append(float(likelier + jitter.random() * probs[token]))
            if probs.max() < 0.9:
                open_choices.append(quantiles[-1])
    assert AcceptCounts.total(counts).accept_length > 1.3
    # Most tokens are all but certain, and would hide a bias among the rest.
    return min(uniformity(quantiles, bins=20), uniformity(open_choices, bins=10))
