"""Which GPUs a session's engines get, and how much of each."""

import os

import pytest
import ray

from sglang_bridge.launch.ray_instance import ray_instance
from specroll.config import EngineSettings, config_for
from specroll.session import engines
from specroll.session.placement import Placement, TrainerGpu, place

GB = 10**9
GPUS = {f"uuid-{n}": str(n) for n in range(8)}


def trainer(count, free, growth):
    return [TrainerGpu(f"uuid-{n}", 80 * GB, free * GB, growth * GB) for n in range(count)]


def test_engines_get_the_gpus_that_the_trainer_leaves():
    engine = EngineSettings(count=2, tensor_parallel=2)
    assert place(engine, 17 * GB, trainer(4, 70, 30), GPUS) == Placement(["4", "5", "6", "7"])
    assert place(engine, 17 * GB, [], GPUS) == Placement()


@pytest.mark.parametrize(
    ("settings", "gpus", "engine_gb"),
    [
        ({"count": 5}, GPUS, 0.85 * (70 - 30 - 16)),
        ({}, {}, 0.85 * (70 - 30 - 16)),  # a cluster, which may choose any GPU
        ({"offload": True}, GPUS, 0.85 * (70 - 30)),
    ],
)
def test_a_shared_gpu_keeps_room_for_the_trainer(settings, gpus, engine_gb):
    placement = place(EngineSettings(**settings), 17 * GB, trainer(4, 70, 30), gpus)
    assert placement == Placement(None, pytest.approx(engine_gb / 70))


def test_an_engine_always_gets_room_for_its_weights():
    tight = place(EngineSettings(tensor_parallel=2), 61 * GB, trainer(8, 65, 45), GPUS)
    assert (tight.is_tight, round(tight.mem_fraction * 65)) == (True, 33)


def test_what_a_gpu_engine_is_started_with(qwen3, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "default_device", lambda: "cuda")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:64")
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    config = config_for(str(qwen3.model), [])
    own, shared = (
        engines.engine_spec(config, qwen3.model, None, None, mem_fraction=f) for f in (None, 0.3)
    )
    assert "--mem-fraction-static" not in own.flags(1, tmp_path)
    assert shared.flags(1, tmp_path)[-2:] == ["--mem-fraction-static", "0.300"]
    variables = own.environment(tmp_path)
    assert variables["PYTORCH_ALLOC_CONF"] == "max_split_size_mb:64"
    assert variables["NCCL_CUMEM_ENABLE"] == "1"


@pytest.mark.engine
def test_ray_sees_only_the_engines_gpus(tmp_path):
    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    with ray_instance(tmp_path / "ray", gpus=["5", "7"]):
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == before
        assert ray.cluster_resources()["GPU"] == 2
        look = ray.remote(num_gpus=2)(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        assert sorted(ray.get(look.remote()).split(",")) == ["5", "7"]
