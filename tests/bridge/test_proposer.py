"""What the proposer drafts, without an engine."""

import os
import subprocess
import sys

import pytest
import torch
from scipy.stats import chisquare

from sglang_bridge import versions
from sglang_bridge.proposer import Chain, Proposer, Request, probs_buffer, self_test
from specroll_core.lookup import WINDOW, find
from specroll_core.proposal import default_gate, propose
from tests.support import mock_device

VOCAB, STEPS = 600, 3
TOKEN_IDS = torch.arange(0, VOCAB, 2)
CALL_KERNEL = """
import runpy, sys, torch
arguments = torch.load(sys.argv[2])
runpy.run_path(sys.argv[1])["chain_speculative_sampling_triton"](*arguments)
torch.save(arguments[:3], sys.argv[2])
"""


def new_proposer(slots, token_ids=TOKEN_IDS, looks_up=True):
    probs = probs_buffer(STEPS, slots, VOCAB, torch.device("cpu"))
    return Proposer(token_ids, VOCAB, default_gate(), probs, looks_up=looks_up)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def drafted(proposer, slots, lengths, logits):
    """`logits` is [steps, requests, draft vocabulary]."""
    proposer.remember(slots, logits[0])
    chain = Chain(proposer, slots, torch.as_tensor(lengths), len(logits))
    for further in logits[1:]:
        chain.extend(further)
    return torch.stack(chain.tokens, 1), proposer.drafted_probs(len(slots), len(logits))


def proposal(proposer, context, logits):
    matches = find(torch.tensor([context[-WINDOW:]], dtype=torch.int32))
    out = torch.zeros(1, VOCAB)
    return propose(logits[None], proposer.vocabulary, matches, proposer.gate, out)[0]


@pytest.mark.parametrize("length", [1, 40, 2 * WINDOW - 4, 3 * WINDOW])
def test_each_token_comes_from_the_proposal_for_the_whole_context(length):
    proposer, slots = new_proposer(5), torch.tensor([3, 1])
    contexts = torch.randint(9, (2, length + 3), generator=seeded(0))
    logits, temperatures = torch.randn(STEPS, 2, len(TOKEN_IDS), generator=seeded(1)), (0.7, 0)
    proposer.start(slots, [Request(list(range(VOCAB)) * 20, 1.0, 0, False)] * 2)  # an earlier use
    prompts = contexts[:, :length].tolist()
    proposer.start(
        slots, [Request(*row, 5, True) for row in zip(prompts, temperatures, strict=True)]
    )
    with_rejected = torch.cat([contexts[:, length:], torch.full((2, 2), 77)], 1)
    proposer.append(slots, torch.tensor([length] * 2), with_rejected)
    tokens, probs = drafted(proposer, slots, [length + 3] * 2, logits)
    for row, temperature in enumerate(temperatures):
        for step in range(STEPS):
            context = contexts[row].tolist() + tokens[row, :step].tolist()
            wanted = proposal(proposer, context, logits[step, row] / (temperature or 1))
            torch.testing.assert_close(probs[row, step], wanted)
    assert tokens[1].equal(probs[1].argmax(-1))


@pytest.mark.parametrize(("engine", "request_looks_up"), [(True, False), (False, True)])
def test_a_probe_and_an_engine_without_lookup_get_the_network_alone(engine, request_looks_up):
    proposer, slots = new_proposer(2, looks_up=engine), torch.tensor([1])
    logits = torch.randn(STEPS, 1, len(TOKEN_IDS), generator=seeded(0))
    proposer.start(slots, [Request([7, 9] * 20, 1.0, 0, request_looks_up)])
    _, probs = drafted(proposer, slots, [40], logits)
    torch.testing.assert_close(probs[0][:, TOKEN_IDS], logits[:, 0].softmax(-1))


def test_an_images_placeholders_are_never_drafted():
    proposer, slots = new_proposer(2), torch.tensor([1])
    proposer.start(slots, [Request([7, 9, 10**9] * 9 + [7, 9], 0, 0, True)])
    tokens, probs = drafted(proposer, slots, [29], torch.zeros(1, 1, len(TOKEN_IDS)))
    assert (tokens.item() < VOCAB, probs.sum().item()) == (True, pytest.approx(1))


@pytest.mark.parametrize("varied", ["seeds", "lengths"])
def test_tokens_are_independent_draws_from_the_reported_probabilities(varied):
    count, logits = 3000, torch.full((len(TOKEN_IDS),), -torch.inf)
    logits[[3, 100, 130, 131, 299]] = torch.tensor([0.0, 1, 2, -1, 1])  # in all three blocks
    proposer, slots = new_proposer(count, looks_up=False), torch.arange(count)
    seeds, lengths = (slots, slots * 0 + 9) if varied == "seeds" else (slots * 0, slots + 1)
    proposer.start(slots, [Request([], 1.0, seed, True) for seed in seeds.tolist()])
    tokens, probs = drafted(proposer, slots, lengths, logits.expand(2, count, -1))
    pairs = torch.outer(*probs[0].double()).flatten()
    seen = torch.bincount(tokens[:, 0] * VOCAB + tokens[:, 1], minlength=VOCAB**2)
    assert chisquare(seen[pairs > 0], pairs[pairs > 0] / pairs.sum() * count).pvalue > 0.001
    alone, _ = drafted(proposer, slots[7:8], lengths[7:8], logits.expand(2, 1, -1))
    assert alone[0].equal(tokens[7])


def decode_steps(device):
    probs, gate = probs_buffer(STEPS, 3, VOCAB, device), default_gate().to(device)
    proposer = Proposer(TOKEN_IDS.to(device), VOCAB, gate, probs, looks_up=True)
    slots, lengths = torch.tensor([[2, 1], [6, 6]]).to(device)
    logits = torch.randn(STEPS, 2, len(TOKEN_IDS), generator=seeded(0)).to(device)
    waits = len(mock_device.host_syncs)
    proposer.start(slots, [Request([1, 2] * 3, 1.0, seed, True) for seed in range(2)])
    for _ in range(2):
        tokens, _ = drafted(proposer, slots, lengths, logits)
        proposer.append(slots, lengths, tokens)
        proposer.guesses.pending = tokens[:, 1]
        proposer.guesses.settle(tokens[:, 0])
        lengths = lengths + 2
    return len(mock_device.host_syncs) - waits, tokens.tolist()


def test_on_a_device_it_drafts_the_same_and_never_waits_for_the_host():
    assert mock_device.on_mock_device(decode_steps) == decode_steps(torch.device("cpu"))


def test_the_self_test_finds_a_map_that_loses_probability():
    self_test(new_proposer(1))
    with pytest.raises(ValueError, match="not a distribution"):
        self_test(new_proposer(1, TOKEN_IDS // 4))


@pytest.mark.contract
@pytest.mark.sglang("takes_proposals")
def test_sglangs_gpu_kernel_reads_the_probabilities_where_they_are(tmp_path):
    count, proposer = 6, new_proposer(9)
    slots, logits = torch.arange(count) + 2, torch.randn(STEPS, count, 300, generator=seeded(0))
    proposer.start(slots, [Request([1, 2, 3] * 5, 1.0, seed, True) for seed in range(count)])
    tokens, probs = drafted(proposer, slots, [15] * count, logits)
    # The target moves half of each drafted token's probability to token 5, so a coin decides.
    halves = probs.gather(2, tokens[..., None]) / 2
    target = torch.cat(
        [probs.scatter(2, tokens[..., None], halves), torch.zeros(count, 1, VOCAB)], 1
    )
    target[..., 5] += 1 - target.sum(-1)
    accepted = torch.arange(count) % (STEPS + 1)
    coins = torch.where(torch.arange(STEPS + 1) < accepted[:, None], 0.49, 0.51)
    nodes = torch.arange(coins.numel()).view_as(coins)
    outputs = [torch.zeros_like(like).int() for like in (nodes, nodes, slots)]
    chains = [torch.nn.functional.pad(tokens, (1, 0)), nodes, None, None]
    draws = [coins, torch.full((count,), 0.5)]
    torch.save([*outputs, *chains, *draws, target, probs, 1, 1, False], file := tmp_path / "call")
    kernel = versions.installed_package() / "kernels/ops/speculative/reject_sampling.py"
    # In a new process, since Triton decides at import whether to interpret.
    command = [sys.executable, "-c", CALL_KERNEL, kernel, file]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    emitted, _, counts = torch.load(file)
    assert counts.tolist() == accepted.tolist()
    for row, length in enumerate(counts.tolist()):
        assert emitted[row, : length + 1].tolist() == [*tokens[row, :length].tolist(), 5]
