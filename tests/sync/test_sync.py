"""The transaction, when nothing fails."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import pytest

from sglang_bridge import versions
from tests.support import patches
from tests.support.engines import sync
from tests.support.leftovers import eventually
from tests.support.tiny import new_model, perturb, with_new_map
from weight_sync import SyncError, Verdict, WeightSync
from weight_sync.updaters.plugin import PluginUpdater

pytestmark = pytest.mark.contract


def test_engines_of_different_shapes_end_up_with_the_policy(sharded, start_engine):
    engines = [
        sharded,
        start_engine(sharded.tiny),
        start_engine(sharded.tiny, setup=patches.unset_staging_dir),
    ]
    for engine in engines:
        engine.greedy(4)  # fills the prefix cache, which the sync must flush
    policy, draft = perturb(sharded.tiny.load()), with_new_map(sharded.tiny.load_draft())

    reports = sync(*engines, target=policy, draft=draft, version=7, bucket_bytes=400_000)

    assert [report.verdict for report in reports] == [Verdict.VERIFIED] * 3
    assert [report.transport for report in reports] == ["file", "file", "gloo"]
    for engine in engines:
        engine.assert_serves(policy, "7")
    assert not list(Path(sharded.handshake().staging_dir).glob("push-*"))
    with pytest.raises(SyncError, match="needs a SPECROLL_STAGING_DIR"):
        sync(engines[2], target=sharded.tiny.model, transport="file")


@pytest.mark.essential
@pytest.mark.parametrize("transport", ["file", "gloo"])
def test_what_an_engine_holds_is_not_sent_again(engine, transport, monkeypatch):
    sent, send = [], PluginUpdater.send

    async def noting(push, role, bucket):
        sent.append(role)
        await send(push, role, bucket)

    monkeypatch.setattr(PluginUpdater, "send", noting)
    weights, policy = WeightSync([engine.url], transport=transport), engine.tiny.load()
    draft = with_new_map(engine.tiny.load_draft())
    for version in (1, 2):
        asyncio.run(weights.sync(target=perturb(policy), draft=draft, version=version))
    (relabelled,) = asyncio.run(weights.sync(target=policy, draft=draft, version=3))
    (idle,) = asyncio.run(weights.sync(draft=draft))

    assert sent == ["target", "draft", "target"]
    assert (relabelled.verdict, idle.verdict, idle.pause_s) == (
        Verdict.VERIFIED,
        Verdict.VERIFIED,
        0,
    )
    engine.assert_serves(policy, "3")


def test_a_float32_policy_is_verified_in_a_16_bit_engine(qwen3, start_engine):
    engine, policy = start_engine(qwen3, extra_flags=("--dtype", "float16")), perturb(qwen3.load())
    (report,) = sync(engine, target=policy, draft=qwen3.load_draft())
    assert report.verdict is Verdict.VERIFIED
    assert {shard.dtype for shard, _ in engine.weight_digests()["target"]} == {"float16"}

    policy.model.norm.weight.data[0] = 1e6
    with pytest.raises(SyncError, match=r"model\.norm\.weight holds 1e\+06, which is infinity"):
        sync(engine, target=policy)


@pytest.mark.essential
@pytest.mark.parametrize("transport", ["file", "gloo"])
def test_a_request_in_flight_loses_no_token(shared_engine, qwen3, transport):
    engine, policy, prompt = shared_engine(qwen3), qwen3.load(), qwen3.prompts()[0]
    length = 400 if versions.installed().has_cpu_speculation else 100
    sampling = {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}
    (undisturbed,) = engine.generate([prompt], **sampling)
    policy.model.embed_tokens.weight.data[0] += 1  # the padding token, which no reply has

    async def sync_meanwhile():
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
        async with aiohttp.request("POST", f"{engine.url}/generate", json=body) as response:
            await response.content.readline()  # the first token is out
            await WeightSync([engine.url], transport=transport).sync(target=policy, version=1)
            events = (await response.read()).decode().split("data: ")
        return json.loads(events[-2])

    reply = asyncio.run(sync_meanwhile())
    assert reply["output_ids"] == undisturbed.tokens
    assert reply["meta_info"]["weight_version"] == "1"  # so it was still running


def test_a_request_that_waits_for_its_grammar_is_kept(qwen3, start_engine):
    engine, policy = (
        start_engine(qwen3, setup=patches.compile_grammars_slowly),
        perturb(qwen3.load()),
    )
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(
            engine.generate, qwen3.prompts(1), regex="[0-9]{9}", max_new_tokens=4
        )
        assert eventually(lambda: "compiling a grammar" in engine.log.read_text())
        sync(engine, target=policy, version=1)
        (reply,) = waiting.result()
    assert (len(reply.tokens), reply.weight_version) == (4, "1")


@pytest.mark.sglang("has_update_sessions")
def test_only_what_is_written_is_post_processed(qwen3, start_engine):
    """A second pass would transpose or requantise FP8 weights."""
    engine = start_engine(qwen3, setup=patches.log_post_processing)

    def layers_processed(**models):
        before = engine.log.read_text().count("post-processing a layer")
        sync(engine, **models)
        return engine.log.read_text().count("post-processing a layer") - before

    assert layers_processed(draft=with_new_map(qwen3.load_draft()), version=1) == 4
    assert layers_processed(target=qwen3.model, version=2) == 0
    assert layers_processed(target=perturb(qwen3.load())) == 8 * 4


def test_a_model_of_another_shape_is_refused_and_the_engine_goes_on(engine):
    for transport in ("file", "gloo"):
        with pytest.raises(SyncError, match=r"embed_tokens.weight has shape \(300, 64\)"):
            sync(engine, target=new_model("qwen3", tied=False, vocab_size=300), transport=transport)
    engine.assert_serves(engine.tiny.load(), "default")


def test_an_engine_without_a_draft_takes_a_target_but_no_draft(qwen3, shared_engine):
    engine, policy = shared_engine(qwen3, draft=None), perturb(qwen3.load())
    with pytest.raises(SyncError, match="has no draft that this one can replace"):
        sync(engine, draft=qwen3.load_draft())
    sync(engine, target=policy, version=1)
    engine.assert_serves(policy, "1")
