"""Top-p, top-k, and what an engine's own defaults must not change."""

import json
from dataclasses import replace

import pytest
import torch

from specroll import Batch
from specroll.trainer.packing import HuggingFacePacker
from specroll_core import log_probs as blocks
from specroll_core.log_probs import (
    Entropy,
    FromHidden,
    FromLogits,
    LogitTransform,
    Sampling,
    Supports,
)
from specroll_core.masks import TokenMasks
from tests.support.episodes import FREE, flat, log_prob_gaps, play

HOT = 2.0


def nucleus(logits, top_p, top_k):
    probs, ids = (logits / HOT).softmax(-1).sort(descending=True)
    return set(ids[(probs.cumsum(0) - probs <= top_p) & (probs > 0)][:top_k].tolist())


def check_truncated_sampling(engine, **limits):
    policy, groups = engine.tiny.load(), play(engine, temperature=HOT, **FREE, **limits)
    (part,) = Batch(groups, HuggingFacePacker(policy, False), HOT).split(12)
    for log_probs in (part.log_probs(policy(**part.inputs).logits), part.forward(policy)):
        assert (log_probs - part.rollout_log_probs).abs().max() < 1e-3
    episodes, same = flat(groups), []
    assert max(log_prob_gaps(policy, e, HOT)[0].max() for e in episodes) > 0.05  # without supports
    for episode in episodes:
        logits = policy(torch.tensor([episode.tokens])).logits[0].detach()
        logits = logits[torch.tensor(episode.sampled_positions) - 1]
        logits[~episode.masks.allowed(torch.arange(logits.shape[1]))] = -torch.inf
        expected = (nucleus(row, limits.get("top_p", 1), limits.get("top_k")) for row in logits)
        same += (one == set(ids) for one, ids in zip(expected, episode.supports, strict=True))
    assert sum(same) > 0.99 * len(same)  # the edge moves with rounding
    assert json.loads(episodes[0].to_json())["supports"] == list(map(list, episodes[0].supports))
    return part, episodes


@pytest.mark.essential
@pytest.mark.contract
@pytest.mark.sglang("returns_sampling_masks")
@pytest.mark.parametrize("limits", [{"top_p": 0.8}, {"top_k": 3}, {"top_p": 0.9, "top_k": 8}])
def test_log_probs_are_exact_under_speculation(qwen3, shared_engine, limits):
    engine = shared_engine(qwen3)  # with the default rule, which no seed decides
    part, episodes = check_truncated_sampling(engine, **limits)
    assert sum(episode.counts.accepted for episode in episodes) > 50
    # A token's mean surprise is the entropy only if it is drawn from that distribution.
    log_probs, entropy = part.forward(engine.tiny.load(), with_entropy=True)
    excess = (log_probs + entropy).detach()
    assert excess.mean().abs() < 5 * excess.std() / len(excess) ** 0.5 < entropy.mean() / 2


@pytest.mark.contract
@pytest.mark.sglang("returns_sampling_masks")
@pytest.mark.parametrize(
    "options",
    [{"draft": None}, {"draft_topk": 2, "draft_tokens": 6}, {"adaptive_steps": True}],
    ids=["no-draft", "tree", "adaptive"],
)
def test_they_are_exact_however_an_engine_drafts(qwen3, start_engine, options):
    check_truncated_sampling(start_engine(qwen3, **options), top_p=0.8)


def test_a_stop_string_ends_a_turn(engine):
    episodes = flat(play(engine, stop="</think>"))
    assert {episode.response.endswith("</think>") for episode in episodes} == {True}


@pytest.mark.contract
def test_an_engines_preferred_parameters_change_nothing(qwen3, start_engine):
    preferred = {"top_k": 1, "repetition_penalty": 1.5, "logit_bias": {"40": 9}, "stop": "e"}
    engine = start_engine(qwen3, extra_flags=("--preferred-sampling-params", json.dumps(preferred)))
    episodes = flat(play(engine, **FREE))
    assert max(log_prob_gaps(qwen3.load(), episode)[0].max() for episode in episodes) < 1e-3
    assert len({episode.response for episode in episodes[:4]}) > 1
    assert max(len(episode.turns) for episode in episodes) == 2
    assert engine.accept_length() > 2


@pytest.mark.parametrize("kind", [Sampling, Entropy])
@pytest.mark.parametrize("as_ids", [True, False], ids=["supports", "masks"])
def test_values_and_gradients_are_those_of_plain_torch(kind, as_ids, monkeypatch):
    monkeypatch.setitem(blocks._BLOCK_ELEMENTS, "cpu", 1)
    torch.manual_seed(0)
    hidden, head = (torch.randn(rows, 8, requires_grad=True) for rows in (6, 96))
    allowed, tokens, weights = torch.rand(6, 96) < 0.1, torch.randint(96, [6]), torch.randn(6)
    allowed[0] = False
    allowed[range(6), tokens] = True
    words = (allowed.view(6, 3, 32).long() << torch.arange(32)).sum(-1).int()
    supports = Supports.of([row.nonzero()[:, 0].tolist() for row in allowed])
    masks = supports if as_ids else TokenMasks(words, torch.arange(6))
    sampling = kind(tokens, masks, 0.7, 96, LogitTransform(0.5, 4.0))

    logits = (hidden @ head.T * 0.5 / 4).tanh() * 4
    every = (logits / 0.7).masked_fill(~allowed, -1e9).log_softmax(-1)
    expected = every[range(6), tokens] if kind is Sampling else -(every.exp() * every).sum(-1)
    plain = replace(sampling, transform=LogitTransform())
    for found in (
        FromHidden.apply(hidden, head, sampling),
        FromLogits.apply(logits, torch.arange(6), plain),
    ):
        gradients = [
            torch.autograd.grad(one @ weights, [hidden, head], retain_graph=True)
            for one in (found, expected)
        ]
        torch.testing.assert_close([found, *gradients[0]], [expected, *gradients[1]])
