"""What runs on a GPU and needs no engine, at Qwen3-8B's shapes. Run it with `make test-gpu`.

Without a GPU, the same code runs on the CPU at toy sizes, which checks only that it still runs.
"""

import multiprocessing
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from draft import Draft, OnlineDraft, OnlineSettings, TokenMasks, VocabMap
from draft.capture.hf import HuggingFaceTarget
from draft.drafting import Drafting, LossConfig
from draft.eagle3.config import DraftConfig
from draft.eagle3.model import _Attention
from draft.training.trainer import DraftTrainer
from draft.windows import WindowChooser
from sglang_bridge.noise import Noise, keys_for
from sglang_bridge.proposer import Chain, Proposer, Request, probs_buffer, proposer_bytes, self_test
from sglang_bridge.protocol import JoinGroup
from sglang_bridge.stopwatch import Stopwatch
from sglang_bridge.weights import broadcast, cuda_ipc, delta, host_loops, packing
from sglang_bridge.weights.digest import digests
from sglang_bridge.weights.tensors import specs_of
from sglang_bridge.weights.validate import WeightMismatchError, peaks
from specroll_core.log_probs import FromHidden, FromLogits, Sampling
from specroll_core.proposal import default_gate
from tests.gpu import kernel

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
SIZES = {  # on a GPU, and on the CPU
    "vocab_size": (151_936, 512),
    "hidden_size": (4096, 64),
    "intermediate_size": (12_288, 128),
    "num_hidden_layers": (36, 8),
    "num_attention_heads": (32, 4),
    "num_key_value_heads": (8, 2),
    "head_dim": (128, 16),
}
CONFIG = Qwen3Config(**{name: sizes[not ON_GPU] for name, sizes in SIZES.items()})
LENGTH, DRAFT_VOCAB, EXPERTS = (16_000, 32_000, 512) if ON_GPU else (96, 128, 4)


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason="needs a CUDA device")


@contextmanager
def measured(what, amount, unit):
    """Prints the block's rate and peak memory, and gives the peak in bytes."""
    result = SimpleNamespace(peak=0)
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    started = time.perf_counter()
    yield result
    if ON_GPU:
        torch.cuda.synchronize()
        result.peak = torch.cuda.max_memory_allocated() - before
    rate = amount / (time.perf_counter() - started)
    memory = f", peak {result.peak / 1e9:.2f} GB" if ON_GPU else ", at a toy size on the CPU"
    print(f"\n{what}: {rate:,.1f} {unit}/s{memory}", end=" ")


def gigabytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values()) / 1e9


def random_weights(dtype):
    """An embedding, many experts, and some shapes that fill no row of a digest evenly."""
    torch.manual_seed(0)
    shapes = [(CONFIG.vocab_size, CONFIG.hidden_size), *[(768, 2048)] * EXPERTS]
    shapes += [(), (7,), (7,), (333, 65), (333, 65), (1018,)]
    return {str(n): torch.randn(shape, device=DEVICE).to(dtype) for n, shape in enumerate(shapes)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_digests_and_peaks_equal_the_cpus(dtype, monkeypatch):
    monkeypatch.setattr(host_loops, "is_suited", lambda _: False)  # Numba may not be installed
    weights = random_weights(dtype)
    on_host = {name: tensor.cpu() for name, tensor in weights.items()}
    assert digests(weights.values()) == digests(on_host.values())
    assert peaks(weights) == peaks(on_host)
    with measured(f"Digests of {dtype}", gigabytes(weights), "GB"):
        digests(weights.values())
    with measured(f"Range check of {dtype}", gigabytes(weights), "GB"):
        peaks(weights)
    weights["2"].view(torch.uint8)[5, 6:8] = 0xFF
    with pytest.raises(WeightMismatchError, match="2 holds NaN"):
        peaks(weights)


def test_a_delta_lands_in_a_strided_shard():
    old = torch.randn(CONFIG.hidden_size, 2 * CONFIG.intermediate_size, device=DEVICE).bfloat16()
    shard = old[:, CONFIG.intermediate_size :]
    new = shard + (torch.rand_like(shard, dtype=torch.float32) < 0.02)
    positions = (new != shard).flatten().nonzero()[:, 0]
    sent = positions.int().cpu(), new.flatten()[positions].cpu()
    with measured("Delta of 2%, in weights covered", new.nbytes / 1e9, "GB"):
        delta.apply([(shard, *sent)])
    assert shard.equal(new)


def copy_and_digest(bucket, gpu):
    torch.cuda.set_device(gpu)
    shared = cuda_ipc.open_bucket(bucket, 0)
    if gpu and torch.cuda.can_device_access_peer(gpu, 0):
        assert not torch._C._cuda_hasPrimaryContext(0)
    with measured("CUDA IPC, once opened", gigabytes(shared), "GB"):
        copies = [tensor.clone() for tensor in shared.values()]
    return digests(copies)


@pytest.mark.parametrize("gpu", [pytest.param(n, marks=needs_gpus(n + 1)) for n in (0, 1)])
def test_another_process_reads_a_bucket_by_cuda_ipc(gpu):
    weights = random_weights(torch.bfloat16)
    assert cuda_ipc.shares_reliably()
    buffer = packing.pack(weights, DEVICE)
    with multiprocessing.get_context("spawn").Pool(1) as engine:
        bucket = cuda_ipc.export_bucket("target", weights, buffer, ranks=1)
        found = engine.apply_async(copy_and_digest, [bucket, gpu]).get(120)
    assert found == digests(weights.values())
    del buffer
    torch.cuda.ipc_collect()


def holds_memory_and_shares():
    held = torch.ones(2**20, device=DEVICE)
    return held.is_cuda, cuda_ipc.shares_reliably()


@needs_gpus(1)
def test_expandable_segments_rule_out_cuda_ipc(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with multiprocessing.get_context("spawn").Pool(1) as trainer:
        assert trainer.apply_async(holds_memory_and_shares).get(120) == (True, False)


def join_and_receive(join, specs):
    torch.cuda.set_device(1)
    return digests(broadcast.Group.join(join, 0).receive(specs).values())


def nccl_group(deadline_s):
    store, port = broadcast.open_rendezvous("127.0.0.1", deadline_s)
    join = JoinGroup(group="g", backend="nccl", host="127.0.0.1", port=port, deadline_s=deadline_s)
    return broadcast.Group(join, store, 0, join.host)


def connect_alone():
    with pytest.raises(TimeoutError, match="did not connect all ranks"):
        nccl_group(5).connect(torch.device("cuda", 0))
    return torch.ones(8, device=DEVICE).sum().item()


@needs_gpus(1)
def test_nccl_gives_up_on_a_missing_rank_and_the_gpu_still_works():
    with multiprocessing.get_context("spawn").Pool(1) as trainer:
        assert trainer.apply_async(connect_alone).get(120) == 8


@needs_gpus(2)
def test_another_gpu_gets_a_bucket_by_nccl():
    weights, group, gpu = random_weights(torch.bfloat16), nccl_group(120), torch.device("cuda", 0)
    with multiprocessing.get_context("spawn").Pool(1) as engine:
        received = engine.apply_async(join_and_receive, [group.join_request, specs_of(weights)])
        group.connect(gpu)
        with measured("NCCL, once connected", gigabytes(weights), "GB"):
            group.send(weights, gpu)
        assert received.get(120) == digests(weights.values())
    group.abort()


@needs_gpus(1)
def test_a_stopwatch_times_kernels_and_does_not_wait_for_them():
    torch.cuda.synchronize()
    with Stopwatch("cuda") as idle:
        pass
    with Stopwatch("cuda") as busy:
        torch.cuda._sleep(2 * 10**9)
    assert not torch.cuda.current_stream().query()
    assert busy.seconds() > 100 * idle.seconds()


def test_the_drafts_attention_runs_in_a_fused_kernel_that_needs_no_plan():
    attention = _Attention(DraftConfig.for_target(CONFIG.to_dict(), DRAFT_VOCAB), 64).to(DEVICE)
    inputs, positions = torch.randn(37, 64, device=DEVICE), torch.arange(37, device=DEVICE)
    with torch.profiler.profile() as profile, torch.autocast(DEVICE.type, torch.bfloat16):
        seen = attention.keys_and_values(inputs, positions, unrotated := lambda x, _: x)
        attention(inputs, positions, unrotated, *seen, positions <= positions[:, None])
    names = {event.name for event in profile.events() if "::_scaled_dot_product" in event.name}
    kernel = "efficient_attention" if ON_GPU else "flash_attention_for_cpu"
    assert names == {f"aten::_scaled_dot_product_{kernel}"}


def test_log_probs_of_a_long_response():
    torch.manual_seed(0)
    vocab_size, width = CONFIG.vocab_size, CONFIG.hidden_size
    hidden = torch.randn(LENGTH, width, device=DEVICE).bfloat16().requires_grad_()
    head = (torch.randn(vocab_size, width, device=DEVICE) / width**0.5).bfloat16().requires_grad_()
    bitmasks = torch.randint(-(2**31), 2**31, (4, vocab_size // 32), dtype=torch.int32) | 1
    masks = TokenMasks(bitmasks, torch.randint(4, (LENGTH,)))
    tokens = 32 * torch.randint(vocab_size // 32, (LENGTH,), device=DEVICE)
    sampling = Sampling(tokens, masks, 0.8, vocab_size)

    logits = (hidden @ head.T).detach().requires_grad_()
    with measured("Log-probs from logits, beside them", LENGTH, "tokens") as from_logits:
        first = FromLogits.apply(logits, torch.arange(LENGTH, device=DEVICE), sampling)
        first.sum().backward()
    with measured("Log-probs from hidden states", LENGTH, "tokens") as from_hidden:
        second = FromHidden.apply(hidden, head, sampling)
        second.sum().backward()

    some = torch.arange(64)
    allowed = masks.take(some).allowed(torch.arange(vocab_size, device=DEVICE))
    dense = (logits[some].float() / 0.8).masked_fill(~allowed, -torch.inf).log_softmax(-1)
    torch.testing.assert_close(first[some], dense[some, tokens[some]], atol=1e-3, rtol=0)
    torch.testing.assert_close(second, first, atol=0.05, rtol=0)
    expected = (logits.grad.T @ hidden).float()
    assert (head.grad - expected).norm() < 0.02 * expected.norm()
    if ON_GPU:
        assert from_logits.peak <= 1.1 * logits.nbytes
        assert from_hidden.peak - head.nbytes <= 0.25 * logits.nbytes


def test_capture_and_draft_training_in_bfloat16():
    torch.manual_seed(0)
    with DEVICE:
        policy = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    target, shape = HuggingFaceTarget(policy), DraftConfig.for_target(CONFIG.to_dict(), DRAFT_VOCAB)
    sampled, chooser = torch.arange(16, LENGTH), WindowChooser(4 * LENGTH, 256)
    masks, features = TokenMasks.unconstrained(len(sampled)), []

    def keep(forward):
        chooser.offer(number := len(features), LENGTH, 16)
        window = chooser.kept[number] if number else None  # one whole, for the longest context
        features.append(forward.features(torch.arange(LENGTH), sampled, masks, window))

    with (
        torch.no_grad(),
        target.capture(target.layers_for(shape), keep),
        measured("Forward passes with capture", 4 * LENGTH, "tokens"),
    ):
        for _ in range(4):
            policy(torch.randint(64, (1, LENGTH), device=DEVICE), logits_to_keep=1, use_cache=False)
    assert all(item.is_finite and item.aux.dtype == torch.bfloat16 for item in features)

    counts = torch.arange(CONFIG.vocab_size, 0, -1, device=DEVICE)
    draft = Draft.untrained(shape, VocabMap.most_frequent(counts, DRAFT_VOCAB), target.head)
    anchors, updates = min(512, LENGTH // 2), 20
    with measured("Draft training, with its start-up", updates * 4 * anchors, "anchors"):
        trainer = DraftTrainer(draft, target, LossConfig(Drafting(5), 1.0, torch.bfloat16))
        before = trainer.score(features).loss
        losses = [trainer.update(features, 1e-4 if ON_GPU else 3e-3) for _ in range(updates)]
    assert None not in losses
    assert trainer.score(features).loss < before
    del trainer

    settings = OnlineSettings(time_share=1e9, max_updates=4)
    online = OnlineDraft(draft, target, settings, steps=5, topk=4, draft_tokens=16)
    online.observe(features)
    with measured("An online round for a tree", 1, "rounds"):
        assert online.update().updates == 4


@needs_gpus(1)
def test_the_noise_is_the_cpus_and_is_never_stored():
    kernel.compare(DEVICE, CONFIG.vocab_size)
    rows = torch.arange(2048, device=DEVICE)
    noise = Noise(keys_for(rows, rows), rows < 0)
    probs = torch.rand(len(rows), CONFIG.vocab_size, device=DEVICE)
    noise.pick(probs)
    with measured("Coupled sampling", 20 * len(rows), "rows") as sampling:
        for _ in range(20):
            noise.pick(probs)
    assert sampling.peak < probs.nbytes / 100


@pytest.mark.parametrize("couples", [False, True])
@pytest.mark.parametrize("requests", [1, 256 if ON_GPU else 4])
def test_the_proposal_in_a_cuda_graph_follows_its_inputs_and_matches_the_cpu(requests, couples):
    steps, vocab_size, checked = 7, CONFIG.vocab_size, min(requests, 4)
    torch.manual_seed(0)
    token_ids = torch.randperm(vocab_size)[:DRAFT_VOCAB]
    logits = 4 * torch.randn(steps, requests, DRAFT_VOCAB, device=DEVICE)
    texts = torch.randint(32, (requests, LENGTH)).tolist()
    wanted = [Request(text, float(row % 2 == 0), row, True) for row, text in enumerate(texts)]

    def new_proposer(count, device):
        probs = probs_buffer(steps, count + 1, vocab_size, device)
        gate = default_gate().to(device)
        proposer = Proposer(token_ids.to(device), vocab_size, gate, probs, looks_up=True)
        proposer.couples = couples
        return proposer

    def drafted(proposer, slots, lengths):
        chain = Chain(proposer, slots, lengths, steps)
        for further in logits[1:, : len(slots)].to(slots.device):
            chain.extend(further)
        return torch.stack(chain.tokens, 1)

    def fill(proposer, slots, lengths):
        slots.copy_(torch.arange(len(slots), 0, -1))
        lengths.fill_(LENGTH)
        proposer.start(slots, wanted[: len(slots)])
        proposer.remember(slots, logits[0].to(slots.device))
        proposer.gate.add_(0.01)  # as a push does

    slots = torch.zeros(requests, dtype=torch.long, device=DEVICE)  # as padding has them
    lengths = slots + 1
    with measured(f"The proposal's start-up for {requests} requests", 1, "starts") as start:
        proposer = new_proposer(requests, DEVICE)
        self_test(proposer)
        tokens = drafted(proposer, slots, lengths)
    assert start.peak < proposer_bytes(steps, requests + 1, vocab_size) + 2**26
    if ON_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tokens = drafted(proposer, slots, lengths)
    fill(proposer, slots, lengths)
    with measured(f"Chains of {steps} for {requests} requests", 20, "batches"):
        for _ in range(20):
            if ON_GPU:
                graph.replay()
            else:
                tokens = drafted(proposer, slots, lengths)

    reference, own_slots = new_proposer(checked, torch.device("cpu")), torch.zeros(checked).long()
    fill(reference, own_slots, own_lengths := own_slots.clone())
    assert tokens[:checked].cpu().equal(drafted(reference, own_slots, own_lengths))
    probs = proposer.drafted_probs(checked, steps).cpu()
    torch.testing.assert_close(probs, reference.drafted_probs(checked, steps), rtol=1e-3, atol=1e-6)
