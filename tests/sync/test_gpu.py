"""The choice among the CUDA transports, and the transports themselves where there is a GPU."""

import asyncio
import os
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sglang_bridge.environment import SHARED_MEMORY, variables_set
from sglang_bridge.protocol import JoinGroup, Rank, Shard
from sglang_bridge.weights import broadcast, packing
from sglang_bridge.weights.tensors import specs_of
from tests.support.engines import changed, sync
from tests.support.tiny import (
    Tiny,
    perturb,
    with_new_map,
)
from weight_sync import SyncError, Verdict, WeightSync
from weight_sync.delta import _Copy
from weight_sync.transports.base import usable_transports
from weight_sync.updaters import plugin


@pytest.mark.parametrize(
    ("trainer_gpu", "engine_gpu", "sees", "shares_folder", "best"),
    [
        ("a", "a", "a", True, "cuda-ipc"),
        ("a", "b", "ab", False, "nccl"),
        ("a", "b", "b", True, "file"),
        ("a", "b", "b", False, "nccl"),
        (None, "b", "b", False, "gloo"),
        ("a", None, "", False, "gloo"),
    ],
)
def test_the_best_transport_is_chosen(trainer_gpu, engine_gpu, sees, shares_folder, best):
    ranks = [Rank(hardware="", gpu=engine_gpu, visible_gpus=list(sees))]
    assert usable_transports(trainer_gpu, ranks, shares_folder=shares_folder)[0] == best


@pytest.mark.parametrize(
    ("engine_gpu", "options", "order"),
    [
        ("b", {"is_idle": True}, ["nccl", "file", "gloo"]),
        ("b", {"is_idle": True, "unreliable": ["nccl"]}, ["file", "gloo", "nccl"]),
        ("a", {"is_idle": True}, ["cuda-ipc", "file", "gloo"]),
        ("a", {"unreliable": ["cuda-ipc"]}, ["file", "gloo", "cuda-ipc"]),
    ],
)
def test_an_idle_engine_gets_nccl_and_none_gets_what_would_fail(engine_gpu, options, order):
    ranks = [Rank(hardware="", gpu=engine_gpu, visible_gpus=[engine_gpu])]
    assert usable_transports("a", ranks, shares_folder=True, **options) == order


def test_an_engine_that_nccl_cannot_connect_gets_files(engine, monkeypatch, caplog):
    """Both ends are said to have GPUs, so the real NCCL is tried, and fails."""
    caplog.set_level("WARNING", "weight_sync")  # which the tests of commands raise
    ranks = [Rank(hardware="", gpu="b", visible_gpus=["b"])]
    monkeypatch.setattr(
        plugin, "usable_transports", lambda *_, **given: usable_transports("a", ranks, **given)
    )
    weights, policy = WeightSync([engine.url], engines_are_idle=True), engine.tiny.load()
    for _ in range(2):
        (report,) = asyncio.run(weights.sync(target=perturb(policy, 0.001)))
        assert (report.verdict, report.transport) == (Verdict.VERIFIED, "file")
    engine.assert_serves(policy)
    assert caplog.text.count("NCCL cannot connect") == 1
    with pytest.raises(SyncError, match="NCCL"):  # a transport that was named is never replaced
        sync(engine, target=perturb(policy, 0.001), transport="nccl")


def test_connecting_gives_up_on_a_rank_that_never_comes(monkeypatch):
    released, aborted = threading.Event(), threading.Event()

    def blocked(*_):  # as NCCL's first collective is
        released.wait(60)
        raise RuntimeError("The peer has closed its socket.")

    stuck = SimpleNamespace(broadcast=blocked, abort=aborted.set)
    monkeypatch.setattr(broadcast, "_make_process_group", lambda *_: stuck)
    join = JoinGroup(group="g", backend="nccl", host="127.0.0.1", port=0, deadline_s=0.05)
    group = broadcast.Group(join, torch.distributed.HashStore(), 1, join.host)
    with pytest.raises(TimeoutError, match="NCCL did not connect all ranks"):
        group.connect(torch.device("cpu"))
    released.set()
    assert aborted.wait(60)


def test_setting_a_variable_leaves_the_others_in_place(monkeypatch):
    monkeypatch.setenv("SPECROLL_OLD", "old")
    monkeypatch.setattr(os, "unsetenv", (removed := []).append)
    with variables_set({"SPECROLL_OLD": "1", "SPECROLL_NEW": "2"}):
        assert (os.environ["SPECROLL_OLD"], os.environ["SPECROLL_NEW"]) == ("1", "2")
    assert (os.environ["SPECROLL_OLD"], removed) == ("old", [b"SPECROLL_NEW"])


def test_nccl_is_never_used_within_one_gpu():
    ranks = [Rank(hardware="", gpu=gpu, visible_gpus=[gpu]) for gpu in "ab"]
    assert usable_transports("a", ranks, shares_folder=False) == ["gloo"]


def test_tensors_of_any_dtype_come_out_of_one_buffer_or_file(tmp_path):
    tensors = {
        "a": torch.rand(3).bfloat16(),
        "b": torch.arange(5),
        "c": torch.rand(9, 40).t(),
        "d": torch.tensor(2.0),
    }
    unpacked = packing.views(packing.pack(tensors, torch.device("cpu")), specs_of(tensors))
    torch.testing.assert_close(unpacked, tensors, rtol=0, atol=0)

    writer, reader = (packing.StagedFile(path := tmp_path / "bucket") for _ in range(2))
    writer.write({"earlier": torch.ones(9000)})
    writer.write(tensors)
    torch.testing.assert_close(reader.read(), tensors, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(ValueError, match="cannot be read as staged weights"):
        reader.read()


def test_a_file_that_stays_mapped_shows_each_new_bucket():
    with tempfile.TemporaryDirectory(dir=SHARED_MEMORY) as folder:
        path = Path(folder, "bucket")
        writer, reader = packing.StagedFile(path), packing.StagedFile(path)

        def round_trip(size=9000):
            writer.write(sent := {"w": torch.rand(size), "b": torch.rand(3, 5).t()})
            torch.testing.assert_close(found := reader.read(), sent, rtol=0, atol=0)
            return found["w"]

        first = round_trip()
        assert round_trip().data_ptr() == first.data_ptr()
        round_trip().add_(1)  # as some of SGLang's loaders do
        round_trip()
        path.unlink()
        for size in (9000, 9000, 100, 100, 9000):
            round_trip(size)


def test_a_delta_is_found_under_deterministic_algorithms(request):
    old = torch.zeros(64, dtype=torch.int16)
    copy = _Copy(
        [Shard(name="w", full_shape=(64,), dtype="bfloat16", dim=0, start=0, stop=64)], [old]
    )
    new = old.index_fill(0, torch.tensor([5]), 9)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert [copy.replace([new]).positions.tolist() for _ in range(2)] == [[5], []]


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    """GPU attention kernels have no heads of 16."""
    return Tiny.build(tmp_path_factory.mktemp("gpu"), "qwen3", tied=False, head_dim=64)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["cuda-ipc", "file", "gloo", "nccl"])
def test_a_gpu_trainer_updates_an_engine_that_runs_cuda_graphs(wide_heads, start_engine, transport):
    if transport == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    engine = start_engine(wide_heads, device="cuda", extra_flags=("--mem-fraction-static", "0.2"))
    policy = perturb(wide_heads.load(), 0.001).to(f"cuda:{int(transport == 'nccl')}")
    before, draft = engine.weight_digests(), with_new_map(wide_heads.load_draft())

    (report,) = sync(engine, target=policy, draft=draft, transport=transport, bucket_bytes=400_000)

    assert (report.verdict, report.transport) == (Verdict.VERIFIED, transport)
    assert changed(before["draft"], engine.weight_digests()["draft"]) == {"d2t", "lm_head.weight"}
    assert engine.accept_length() > 2
