"""Which GPUs a session's engines get, and how much of each."""

import os
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

import pytest
import ray

from draft.drafting import Drafting
from sglang_bridge.launch.gpu_memory import working_bytes
from sglang_bridge.launch.ray_instance import ray_instance
from sglang_bridge.launch.spec import MEMORY_SAVER_FLAG, EngineSpec
from specroll.config.settings import EngineSettings, config_for
from specroll.session import engines
from specroll.session.placement import Placement, TrainerGpu, place

GB = 10**9
GPUS = {f"uuid-{n}": str(n) for n in range(8)}


def trainer(count, free, growth):
    return [TrainerGpu(f"uuid-{n}", 80 * GB, free * GB, growth * GB) for n in range(count)]


def placed(settings, gpus, trainers, working_gb, weight_gb=17):
    working = {requests: size * GB for requests, size in working_gb.items()}
    return place(EngineSettings(**settings), weight_gb * GB, working, trainers, gpus)


def test_engines_get_the_gpus_that_the_trainer_leaves():
    engine, spare = {"count": 2, "tensor_parallel": 2}, ["4", "5", "6", "7"]
    assert placed(engine, GPUS, trainer(4, 70, 30), {256: 6}) == Placement(spare, None, False, 256)
    assert placed(engine, GPUS, [], {256: 6}) == Placement()
    fraction = pytest.approx(1 - (15 * GB + 4 * 2**30) / (80 * GB))  # SGLang would leave 14 GB
    large = placed(engine, GPUS, trainer(4, 70, 30), {256: 15})
    assert large == Placement(spare, fraction, False, 256)


@pytest.mark.parametrize(
    ("settings", "gpus", "requests", "engine_gb"),
    [
        ({"count": 5}, GPUS, 64, 70 - 10 - 10 - 16 - 8),
        ({}, {}, 64, 70 - 10 - 10 - 16 - 8),  # a cluster, which may choose any GPU
        ({"offload": True}, GPUS, 256, 70 - 10 - 15),
    ],
)
def test_a_shared_gpu_keeps_room_for_both(settings, gpus, requests, engine_gb):
    trainers = [replace(gpu, transient=10 * GB) for gpu in trainer(4, 70, 10)]
    placement = placed(settings, gpus, trainers, {256: 15, 64: 8, 16: 7})
    assert placement == Placement(None, pytest.approx(engine_gb / 70), False, requests)


def test_an_engine_always_gets_room_for_its_weights():
    tight = placed({"tensor_parallel": 2}, GPUS, trainer(8, 65, 45), {256: 15, 16: 7}, 61)
    assert (tight.is_tight, round(tight.mem_fraction * 65), tight.max_requests) == (True, 33, 16)


def gpu_spec(**fields):
    return EngineSpec(Path("model"), Path("draft"), "cuda", **{"adaptive_steps": True} | fields)


def test_the_recipes_memory_is_as_the_manual_says():
    spec = gpu_spec(drafting=Drafting(7))
    assert 4 * 3 * len(spec.graph_batch_sizes) == 216
    assert round(working_bytes(spec, 151_936) / GB, 1) == 13.4
    fewer = replace(spec, extra_flags=("--max-running-requests=20",))
    assert fewer.graph_batch_sizes == [1, 2, 4, 8, 12, 16, 20]
    assert working_bytes(fewer, 151_936) == working_bytes(replace(spec, max_requests=20), 151_936)


def parsed_by_sglang(spec, scratch):
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := ArgumentParser())
    return parser.parse_args(spec.flags(1, scratch))


@pytest.mark.contract
def test_sglang_reads_a_gpu_engines_graph_flags(tmp_path):
    ours = parsed_by_sglang(gpu_spec(max_requests=6, extra_flags=(MEMORY_SAVER_FLAG,)), tmp_path)
    assert (ours.cuda_graph_bs_decode, ours.cuda_graph_backend_prefill) == (
        [1, 2, 4, 6],
        "disabled",
    )
    theirs = parsed_by_sglang(gpu_spec(extra_flags=("--cuda-graph-max-bs-decode", "8")), tmp_path)
    assert (theirs.cuda_graph_bs_decode, theirs.cuda_graph_backend_prefill) == (None, None)


def test_an_engine_that_sleeps_finds_the_cuda_runtime_and_frees_its_graphs(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/mine")
    spec = gpu_spec(extra_flags=(MEMORY_SAVER_FLAG,))
    variables = spec.environment(tmp_path)
    first, *added = variables["LD_LIBRARY_PATH"].split(":")
    assert (first, variables["SGLANG_MEMORY_SAVER_CUDA_GRAPH"]) == ("/mine", "1")
    assert [bool(list(Path(folder).glob("libcudart.so.*"))) for folder in added] == [True]
    with_prefill = replace(
        spec, extra_flags=(MEMORY_SAVER_FLAG, "--cuda-graph-backend-prefill=full")
    )
    assert "SGLANG_MEMORY_SAVER_CUDA_GRAPH" not in with_prefill.environment(tmp_path)
    assert "LD_LIBRARY_PATH" not in gpu_spec().environment(tmp_path)


def test_a_session_lowers_the_requests_of_an_engine_that_lacks_memory(qwen3, monkeypatch, capsys):
    monkeypatch.setattr(engines, "default_device", lambda: "cuda")
    config = config_for(str(qwen3.model), ["rollout.episodes_per_engine=60"])
    spec = engines.engine_spec(config, qwen3.model, qwen3.draft, None)
    assert spec.max_requests == 60 + config.monitor.probe_prompts
    assert engines._placement(config, spec, trainer(1, 70, 10)).max_requests == 64
    assert engines._placement(config, spec, trainer(1, 70, 46)).max_requests == 16
    assert "memory for 16 requests" in capsys.readouterr().err


def test_what_a_gpu_engine_is_started_with(qwen3, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "default_device", lambda: "cuda")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:64")
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    config = config_for(str(qwen3.model), [])
    own, shared = (
        engines.engine_spec(config, qwen3.model, None, None, placement=placement)
        for placement in (None, Placement(None, 0.3))
    )
    assert "--mem-fraction-static" not in own.flags(1, tmp_path)
    assert shared.flags(1, tmp_path)[-2:] == ["--mem-fraction-static", "0.300"]
    variables = own.environment(tmp_path)
    assert variables["PYTORCH_ALLOC_CONF"] == "max_split_size_mb:64"
    assert variables["NCCL_CUMEM_ENABLE"] == "1"
    assert variables["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] == "0"


@pytest.mark.engine
def test_ray_sees_only_the_engines_gpus(tmp_path):
    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    with ray_instance(tmp_path / "ray", gpus=["5", "7"]):
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == before
        assert ray.cluster_resources()["GPU"] == 2
        look = ray.remote(num_gpus=2)(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        assert sorted(ray.get(look.remote()).split(",")) == ["5", "7"]
        assert (tmp_path / "ray").resolve().parents[2].stat().st_mode & 0o777 == 0o700
    assert list((tmp_path / "ray").iterdir())
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o002]
