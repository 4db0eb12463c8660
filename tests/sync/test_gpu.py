"""The choice among the CUDA transports, and the transports themselves where there is a GPU."""

import pytest
import torch

from sglang_bridge.protocol import Rank, Shard
from sglang_bridge.weights import packing
from sglang_bridge.weights.tensors import specs_of
from tests.support.engines import changed, sync
from tests.support.tiny import (
    Tiny,
    perturb,
    with_new_map,
)
from weight_sync import Verdict
from weight_sync.delta import _Copy
from weight_sync.transports.base import usable_transports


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

    packing.write_file(path := tmp_path / "bucket", {"earlier": torch.ones(9000)})
    packing.write_file(path, tensors)
    torch.testing.assert_close(packing.map_file(path), tensors, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(ValueError, match="cannot be read as staged weights"):
        packing.map_file(path)


def test_a_delta_is_found_under_deterministic_algorithms(request):
    old = torch.zeros(64, dtype=torch.int16)
    copy = _Copy(
        [Shard(name="w", full_shape=(64,), dtype="bfloat16", dim=0, start=0, stop=64)], old
    )
    new = old.index_fill(0, torch.tensor([5]), 9)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert [copy.replace(new).positions.tolist() for _ in range(2)] == [[5], []]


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
