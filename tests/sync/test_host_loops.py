"""The compiled loops, which only large tensors reach, against torch's own kernels."""

import multiprocessing
import sys

import pytest
import torch

from sglang_bridge.protocol import Shard
from sglang_bridge.weights import delta, host_loops
from sglang_bridge.weights.digest import digests
from sglang_bridge.weights.tensors import dtype_name
from weight_sync.delta import DeltaEncoder

SIZES = [1, 4095, 4096, 4097, 200_001]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(host_loops, "LEAST_BYTES", 1)
    monkeypatch.setattr(host_loops, "_PIECE_BYTES", 7 * 4072)
    torch.manual_seed(0)


def test_digests_are_torchs(monkeypatch):
    tensors = [torch.randn(rows * 1018 + rest) for rows in range(17) for rest in (0, 3)]
    found = digests(tensors)
    monkeypatch.setattr(host_loops, "LEAST_BYTES", 2**30)
    assert digests(tensors) == found


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32], ids=str)
def test_a_delta_holds_just_what_changed(dtype):
    new = {str(size): torch.randn(size).to(dtype) for size in SIZES}
    held, encoder = [tensor.clone() for tensor in new.values()], DeltaEncoder()
    common = {"dtype": dtype_name(dtype), "dim": 0, "start": 0}
    shards = {Shard(name=str(n), full_shape=(n,), stop=n, **common): "" for n in SIZES}
    assert encoder.encode(new, shards) is None
    for share in (0, 0.002, 0.02):
        changed = [torch.rand(size) < share for size in SIZES]
        changed[-1][-4200:] = share > 0  # more in one piece than there is room for at first
        for tensor, where in zip(new.values(), changed, strict=True):
            delta.as_integers(tensor)[where] ^= 1
        encoder.begin()
        _, (found,) = delta.separate(encoder.encode(new, shards).tensors)
        _, positions, values = zip(*found.by_shard(), strict=True)
        assert [p.tolist() for p in positions] == [c.nonzero()[:, 0].tolist() for c in changed]
        delta.apply(zip(held, positions, values, strict=True))
        assert digests(held) == digests(new.values())


def test_a_value_that_overflows_in_an_engine_is_never_taken_for_finite():
    new, encoder = {"w": torch.randn(5000)}, DeltaEncoder()
    shards = {Shard(name="w", full_shape=(5000,), dtype="float16", dim=0, start=0, stop=5000): ""}
    encoder.encode(new, shards)
    for value, is_finite in [(1, True), (2, True), (1e5, False), (1e5, False), (3, True)]:
        new["w"][7] = value
        encoder.begin()
        assert ("w" in encoder.encode(new, shards).finite) == is_finite


@pytest.mark.parametrize("position", [-1, -(2**31), 8, 2**31 - 1])
def test_a_damaged_position_stays_inside_its_shard(position):
    memory = torch.zeros(24)
    delta.apply([(memory[8:16], torch.tensor([position], dtype=torch.int32), torch.ones(1))])
    assert memory[8:16].sum() == memory.sum() == 1


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32], ids=str)
def test_one_pass_writes_every_shard_and_digests_those_that_it_reads_in_place(dtype):
    row = 4072 // dtype.itemsize
    sizes = [row, 64 * row, 64 * row + 1, 150 * row + 7, row - 1]
    held = [torch.randn(size).to(dtype) for size in sizes]
    held += [torch.randn(9000).to(dtype)[1:], torch.randn(90, 100).to(dtype).t()]
    wanted, changes = [tensor.contiguous().clone() for tensor in held], {}
    for at, (view, new) in enumerate(zip(held, wanted, strict=True)):
        is_changed = torch.rand(view.numel()) < 0.02
        is_changed[[0, -1]] = True
        bits = delta.as_integers(new).view(-1)
        bits[is_changed] ^= 1
        changes[at] = view, is_changed.nonzero()[:, 0].int(), bits[is_changed]
    assert delta.apply_and_digest(changes) == dict(enumerate(digests(wanted[:4])))
    assert digests(held) == digests(wanted)


@pytest.mark.parametrize("position", [-(2**31), -1, 5, 200_000, 2**31 - 1])
def test_no_damaged_position_is_written_after_its_row_was_read(position):
    memory = torch.zeros(200_016)
    shard, positions = memory[8:-8], torch.tensor([0, 150_000, position], dtype=torch.int32)
    found = delta.apply_and_digest({0: (shard, positions, torch.ones(3))})
    assert [found[0]] == digests([shard])
    assert shard.sum() == memory.sum() >= 2


def test_a_forked_process_has_threads_of_its_own():
    tensors = [torch.randn(2000)]
    found = digests(tensors)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(digests(tensors) != found), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
