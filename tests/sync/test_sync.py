import asyncio
import json
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from tests.support.tiny import log_probs, new_model, perturb
from weight_sync import SyncError, Verdict, WeightSync


def sync(*engines, **models):
    return asyncio.run(WeightSync([engine.url for engine in engines]).sync(**models))


def assert_serves(engine, policy, version):
    prompt, reply = engine.tiny.prompts()[0], engine.greedy()[0]
    assert reply.log_probs == pytest.approx(log_probs(policy, prompt, reply.tokens), abs=1e-4)
    assert reply.weight_version == version


def test_engines_of_different_shapes_end_up_with_the_policy(tiny, start_engine):
    engines = [start_engine(tiny), start_engine(tiny, tensor_parallel=2)]
    for engine in engines:
        engine.greedy()  # fills the prefix cache, which the sync must flush
    policy = perturb(tiny.load())

    reports = sync(*engines, target=policy, draft=tiny.load_draft(), version=7)

    assert [report.verdict for report in reports] == [Verdict.VERIFIED] * 2
    for engine in engines:
        assert_serves(engine, policy, "7")
        staging_dir = Path(asyncio.run(engine.client.handshake()).staging_dir)
        assert not list(staging_dir.rglob("*.safetensors"))


def test_a_float32_policy_is_verified_in_a_bfloat16_engine(qwen3, start_engine):
    engine = start_engine(qwen3, extra_flags=("--dtype", "bfloat16"))
    (report,) = sync(engine, target=perturb(qwen3.load()), draft=qwen3.load_draft())
    assert report.verdict is Verdict.VERIFIED
    assert {shard.dtype for shard, _ in engine.holdings().target.digests} == {"bfloat16"}


def test_a_bit_flipped_on_the_way_is_named_and_the_engine_serves_nothing(
    qwen3, start_engine, monkeypatch
):
    engine, policy = start_engine(qwen3, tensor_parallel=2), perturb(qwen3.load())
    weights = WeightSync([engine.url])
    name, push = "model.layers.3.self_attn.v_proj.weight", EngineClient.push

    async def damage_then_push(client, role, staged, version):
        tensors = {key: value.clone() for key, value in load_file(staged).items()}
        tensors[name].view(torch.int32)[-1, -1] ^= 1  # in the part that only rank 1 holds
        save_file(tensors, staged)
        await push(client, role, staged, version)

    with monkeypatch.context() as patch:
        patch.setattr(EngineClient, "push", damage_then_push)
        with pytest.raises(SyncError, match=f"1 tensors .* target:{name}"):
            asyncio.run(weights.sync(target=policy))
    with pytest.raises(SyncError, match="last sync of its target failed"):
        asyncio.run(weights.sync(draft=qwen3.load_draft()))
    with pytest.raises(EngineError, match="did not answer within"):
        asyncio.run(engine.client.post("generate", {"input_ids": [1]}, deadline_s=2))

    asyncio.run(weights.sync(target=policy, version=2))
    assert_serves(engine, policy, "2")


def test_a_sync_recovers_an_engine_whose_trainer_died_in_mid_push(qwen3, start_engine):
    engine, policy = start_engine(qwen3), perturb(qwen3.load())
    asyncio.run(engine.client.pause())
    asyncio.run(engine.client.post("begin_weight_update", {}))
    sync(engine, target=policy, version=1)
    assert_serves(engine, policy, "1")


def test_a_request_in_flight_loses_no_token(qwen3, start_engine):
    engine, policy, prompt = start_engine(qwen3), qwen3.load(), qwen3.prompts()[0]
    sampling = {"temperature": 0, "max_new_tokens": 900, "ignore_eos": True}
    (undisturbed,) = engine.generate([prompt], **sampling)

    async def sync_meanwhile():
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
        async with aiohttp.request("POST", f"{engine.url}/generate", json=body) as response:
            await response.content.readline()  # the first token is out
            await WeightSync([engine.url]).sync(target=policy, version=1)
            events = (await response.read()).decode().split("data: ")
        return json.loads(events[-2])

    reply = asyncio.run(sync_meanwhile())
    assert reply["output_ids"] == undisturbed.tokens
    assert len(reply["meta_info"]["weight_versions"]) == 2


def test_a_killed_trainer_leaves_no_staged_file(tmp_path, leftovers):
    script = (
        "import os, sys, pathlib, torch; from weight_sync.staging import Staging\n"
        "folder = pathlib.Path(sys.argv[1]); staging = Staging([folder])\n"
        "print(staging.stage('target', {'w': torch.ones(2)}, folder).exists(), flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    trainer = subprocess.run([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE)
    assert trainer.stdout == b"True\n"
    assert not leftovers.remaining()
    assert not list(tmp_path.iterdir())


def test_a_model_of_another_shape_is_refused_and_the_engine_goes_on(engine):
    with pytest.raises(SyncError, match=r"embed_tokens.weight has shape \(300, 64\)"):
        sync(engine, target=new_model("qwen3", tied=False, vocab_size=300))
    assert_serves(engine, engine.tiny.load(), "default")


def test_an_engine_without_a_draft_takes_a_target_but_no_draft(qwen3, start_engine):
    engine, policy = start_engine(qwen3, draft=None), perturb(qwen3.load())
    with pytest.raises(SyncError, match="has no EAGLE3 draft"):
        sync(engine, draft=qwen3.load_draft())
    sync(engine, target=policy, version=1)
    assert_serves(engine, policy, "1")
