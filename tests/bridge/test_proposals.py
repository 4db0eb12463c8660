"""Lookup in real engines, how its gate gets there, and a proposal that cannot start."""

import asyncio
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.probe import Probe
from sglang_bridge.proposer import Chain, Proposer, Request, probs_buffer
from sglang_bridge.weights.digest import digests
from specroll.monitor.doctor import Doctor
from specroll_core.proposal import GATE_TENSOR, default_gate
from tests.support import patches
from tests.support.engines import sync
from tests.support.sampling import sampling_p_value

pytestmark = [pytest.mark.contract, pytest.mark.sglang("takes_proposals")]
GREEDY = {"temperature": 0, "max_new_tokens": 48, "ignore_eos": True}


def dead(draft):
    """Its logits are all zero, so that lookup's part can be replayed without a network."""
    head = torch.zeros_like(draft.weights["lm_head.weight"])
    return replace(draft, weights={**draft.weights, "lm_head.weight": head})


def replayed_steps(draft, prompt, reply):
    """The verify steps of a dead draft's greedy chains of 3."""
    size, slots = draft.config.vocab_size, torch.tensor([0])
    probs = probs_buffer(3, 1, size, slots.device)
    gate = draft.tensors().get(GATE_TENSOR, default_gate())
    proposer = Proposer(draft.vocab.token_ids, size, gate, probs, looks_up=True)
    text, length, steps = [*prompt, *reply], len(prompt) + 1, 0
    while length < len(text):
        proposer.start(slots, [Request(text[:length], 0, 0, True)])
        chain = Chain(proposer, slots, torch.tensor([length]), 3)
        for _ in range(2):
            chain.extend(proposer.logits)
        is_right = [int(a) == b for a, b in zip(chain.tokens, text[length:], strict=False)]
        length, steps = length + 1 + [*is_right, False].index(False), steps + 1
    return steps


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tensor_parallel": 2},
        {"extra_flags": ("--chunked-prefill-size", "16"), "setup": patches.retract_often},
    ],
    ids=["tp1", "tp2", "chunked and retracted"],
)
def test_lookup_drafts_from_the_whole_context_and_a_probe_shows_the_dead_network(
    qwen3, shared_engine, options
):
    engine, draft = shared_engine(qwen3, **options), dead(qwen3.load_draft())
    sync(engine, draft=draft)
    prompts = [[*p, *r.tokens, *p] for p, r in zip(qwen3.prompts(), engine.greedy(), strict=True)]
    before = AcceptCounts.binned(engine.handshake().alone_histogram)
    for _ in range(2):  # the second time from the prefix cache
        replies = engine.generate(prompts, **GREEDY)
        counts = AcceptCounts.total(reply.counts for reply in replies)
        wanted = [replayed_steps(draft, p, r.tokens) for p, r in zip(prompts, replies, strict=True)]
        if "setup" in options:  # where a prefill emits the token after each retraction
            assert counts.verify_steps <= sum(wanted) + len(prompts)
        else:
            assert [reply.counts.verify_steps for reply in replies] == wanted
        assert counts.accept_length > 1.3
    alone = AcceptCounts.binned(engine.handshake().alone_histogram).since(before)
    assert alone.accept_length < 1.05
    probed = asyncio.run(Probe(prompts).run(engine.client))
    assert AcceptCounts.total(reply.counts for reply in probed).accept_length < 1.05


def held_gate(engine):
    return {
        digest for shard, digest in engine.weight_digests()["draft"] if shard.name == GATE_TENSOR
    }


def test_the_gate_comes_with_the_folder_and_with_pushes_that_have_it(qwen3, start_engine, tmp_path):
    draft, first, second = qwen3.load_draft(), default_gate() + 1e-6, default_gate() - 1e-6
    draft.save(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {GATE_TENSOR: first}, file)
    engine = start_engine(qwen3, draft=tmp_path, setup=patches.lose_weights_in_an_offload)
    assert held_gate(engine) == set(digests([first]))
    others = {name: tensor for name, tensor in draft.tensors().items() if name != GATE_TENSOR}
    engine.push_stock(others | {GATE_TENSOR: second}, selector="draft")
    engine.push_stock(others, selector="draft")
    for route in ("release_memory_occupation", "resume_memory_occupation"):
        engine.stock.post(route, {})
    assert held_gate(engine) == set(digests([second]))


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        (patches.break_the_proposal, "not a distribution"),
        (patches.lose_a_hook_of_the_proposal, "EagleDraftWorker.moved"),
    ],
)
def test_an_engine_whose_proposal_fails_says_so_and_samples_exactly(
    qwen3, start_engine, setup, cause
):
    engine = start_engine(qwen3, setup=setup)
    draft = engine.handshake().draft
    assert (draft.rule, draft.lookup) == ("greedy", False)
    assert cause in draft.fallback
    assert draft.fallback in engine.log.read_text()
    assert sampling_p_value(engine, 1.0) > 0.001
    report = asyncio.run(Doctor([engine.client], None, None).examine())
    assert [alarm.name for alarm in report.alarms] == ["proposal-failed"]
