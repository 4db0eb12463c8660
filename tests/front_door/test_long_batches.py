"""Micro-batches by tokens, and log-probs and capture without logits."""

from random import Random
from types import SimpleNamespace

import pytest
import torch

from draft import OnlineDraft
from specroll.trainer import batch as batches
from specroll.trainer.batch import Batch
from specroll.trainer.packing import HuggingFacePacker
from tests.support.episodes import PROMPTS, play
from tests.support.tiny import new_model


@pytest.mark.parametrize(
    ("family", "options", "has_mask"),
    [
        ("qwen3", {}, False),
        ("mistral", {"sliding_window": 4}, False),
        ("qwen3", {"attn_implementation": "eager"}, True),
        ("mixtral", {"output_router_logits": True}, True),
    ],
)
def test_padding_is_masked_only_where_that_helps(family, options, has_mask):
    policy = new_model(family, tied=True, num_hidden_layers=2, **options).eval()
    sequences = [list(range(3, 14)), [7, 8, 9]]
    sampled = [torch.arange(1, len(tokens)) for tokens in sequences]
    packed = HuggingFacePacker(policy, False).pack(sequences, sampled)
    assert ("attention_mask" in packed.inputs) == has_mask
    alone = torch.cat([policy(torch.tensor([tokens])).logits[0, :-1] for tokens in sequences])
    together = policy(**packed.inputs).logits.flatten(0, 1)[packed.logit_rows]
    torch.testing.assert_close(together, alone)


def test_all_ranks_get_as_many_parts_within_the_token_budget(monkeypatch):
    monkeypatch.setattr(batches, "Part", lambda episodes, *_: episodes)
    random = Random(0)

    def episode():
        one = SimpleNamespace(tokens=[0] * random.choice([5, 30, 120]), error=None, reward=1.0)
        return SimpleNamespace(**vars(one), sequences=[one])

    for ranks in (1, 2, 3) * 20:
        groups = [[episode() for _ in range(4)] for _ in range(2 * ranks)]
        shares = [Batch(groups, None, 1.0, rank, ranks) for rank in range(ranks)]
        by_rank = [share.split(3, max_tokens=100) for share in shares]
        assert len(set(map(len, by_rank))) == 1
        for share, parts in zip(shares, by_rank, strict=True):
            assert [one for part in parts for one in part] == share.trajectories
            for part in parts:
                padded = len(part) * max(len(one.tokens) for one in part)
                assert len(part) == 1 or (len(part) <= 3 and padded <= 100)
    with pytest.raises(ValueError, match="Give a `size`, a positive `max_tokens`"):
        shares[0].split()


@pytest.mark.parametrize(
    ("family", "options", "share_prefixes"),
    [
        ("qwen3", {}, False),
        ("qwen3", {}, True),
        ("gemma2", {"final_logit_softcapping": 0.5}, False),
    ],
)
def test_log_probs_without_logits_are_the_same(engine, family, options, share_prefixes):
    policy = new_model(family, tied=True, **options).eval()
    (part,) = Batch(play(engine), HuggingFacePacker(policy, share_prefixes), 0.8).split(12)

    def with_gradients(log_probs):
        return log_probs, torch.autograd.grad(log_probs.sum(), list(policy.parameters()))

    expected = with_gradients(part.log_probs(policy(**part.inputs).logits))
    hidden = policy.model(**part.inputs).last_hidden_state
    for found in (part.log_probs_from_hidden(hidden, policy.lm_head.weight), part.forward(policy)):
        torch.testing.assert_close(with_gradients(found), expected, atol=2e-3, rtol=1e-3)
    with pytest.raises(ValueError, match="Pass the decoder's output"):
        part.log_probs_from_hidden(hidden[:, 1:], policy.lm_head.weight)
    reference = new_model("granite", tied=True, logits_scaling=3.0).eval()
    expected = part.log_probs(reference(**part.inputs).logits)
    torch.testing.assert_close(part.forward(reference), expected, atol=2e-3, rtol=1e-3)


def fused_loss(policy, part):
    """As Liger's patched models do, it returns a loss and no logits."""

    def drop_logits(module, args, output):
        output.logits = None

    with policy.register_forward_hook(drop_logits, prepend=True):
        assert policy(**part.inputs).logits is None


@pytest.mark.parametrize(
    "run",
    [
        fused_loss,
        lambda policy, part: part.forward(policy),
        lambda policy, part: policy.model(**part.inputs),
    ],
)
def test_a_pass_without_logits_is_captured(engine, join, run):
    policy = engine.tiny.load()
    with join(engine, policy=policy) as session:
        batch = session.rollout(PROMPTS)
        with session.capture(batch):
            for part in batch.split(max_tokens=300):
                run(policy, part)
        row = session.sync()
    assert (row["draft/captured_tokens"], row["draft/updates"]) == (batch.sampled_tokens, 2)
    assert row["train/logprob_gap"] < 1e-4


def test_tokens_that_there_is_no_room_for_still_count_for_the_vocabulary(engine, join, monkeypatch):
    policy, counted = engine.tiny.load(), []
    monkeypatch.setattr(OnlineDraft, "count", lambda _, tokens: counted.extend(tokens))
    uncut = "rollout.max_response_tokens=80"  # of a window, only its own tokens count
    with join(engine, "draft.buffer_mb=1", uncut, policy=policy) as session:
        batch = session.rollout(PROMPTS)
        with session.capture(batch):
            policy(**batch.split(12)[0].inputs)
        row = session.sync()
    assert 0 < len(counted) == batch.sampled_tokens - row["draft/captured_tokens"]
    assert row["draft/updates"] == 2
