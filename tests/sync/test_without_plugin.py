import asyncio
import shutil
from dataclasses import replace

import aiohttp
import pytest
import torch

from sglang_bridge import versions
from tests.support.engines import sync
from tests.support.tiny import parameters, perturb, with_new_map
from weight_sync import SyncError, Verdict, WeightSync

pytestmark = pytest.mark.contract


def test_a_target_goes_in_unverified_and_spares_the_draft(qwen3, start_engine):
    engine = start_engine(qwen3, plugin=False, tensor_parallel=2)
    weights, policy = WeightSync([engine.url], bucket_bytes=400_000), qwen3.load()
    for version in (1, 2):
        (report,) = asyncio.run(weights.sync(target=perturb(policy, 0.001), version=version))
        engine.assert_serves(policy, str(version))
    assert (report.verdict, report.transport) == (Verdict.UNVERIFIABLE, "gloo")
    assert "Install specroll" in report.problem
    assert engine.accept_length() > 2

    narrow = {"model.layers.7.mlp.down_proj.weight": torch.ones(64, 120)}
    with pytest.raises(SyncError, match=r"down_proj\.weight has shape"):
        sync(engine, target=parameters(policy) | narrow)
    engine.assert_serves(policy, "2")


def test_a_target_is_refused_if_the_engines_shapes_are_unknown(qwen3, start_engine, tmp_path):
    folder = shutil.copytree(qwen3.model, tmp_path / "elsewhere")
    engine = start_engine(qwen3, plugin=False, model=folder, draft=None)
    shutil.rmtree(folder)
    with pytest.raises(SyncError, match=r"tells its shapes\. Install specroll"):
        sync(engine, target=qwen3.model)


def test_a_draft_goes_in_only_with_the_map_that_the_engine_has(qwen3, start_engine, tmp_path):
    folder, draft = shutil.copytree(qwen3.draft, tmp_path / "draft"), qwen3.load_draft()
    engine = start_engine(qwen3, plugin=False, draft=folder)
    if not versions.installed().has_update_sessions:
        with pytest.raises(SyncError, match=r"cannot address its draft alone\. Install specroll"):
            sync(engine, draft=draft)
        return
    healthy = engine.accept_length()
    sync(engine, draft=replace(draft, weights={**draft.weights, "norm.weight": torch.zeros(64)}))
    assert engine.accept_length() < 1.2
    sync(engine, draft=draft)

    with pytest.raises(SyncError, match=r"new vocabulary map\. Install specroll"):
        sync(engine, draft=with_new_map(draft))
    with_new_map(draft).save(folder)  # the folder no longer says what the engine has
    with pytest.raises(SyncError, match="its vocabulary map is unknown"):
        sync(engine, draft=with_new_map(draft))
    assert engine.accept_length() == healthy
    engine.assert_serves(qwen3.load())


def test_a_request_in_flight_is_never_lost(qwen3, start_engine):
    engine, policy = start_engine(qwen3, plugin=False, draft=None), qwen3.load()
    sampling = {"temperature": 0, "max_new_tokens": 400, "ignore_eos": True}

    async def sync_meanwhile():
        body = {"input_ids": qwen3.prompts()[0], "sampling_params": sampling, "stream": True}
        async with aiohttp.request("POST", f"{engine.url}/generate", json=body) as response:
            await response.content.readline()
            syncing = WeightSync([engine.url]).sync(target=policy, version=1)
            if versions.installed().flushes_while_paused:
                await syncing
            else:
                with pytest.raises(SyncError, match="with requests in flight"):
                    await syncing
            return await response.text()

    assert '"completion_tokens":400' in asyncio.run(sync_meanwhile())
