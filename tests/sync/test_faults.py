"""Damage on the way, engines that hang or die, and trainers that are killed."""

import asyncio
import os
import signal
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import pytest
import torch

from sglang_bridge import versions
from tests.support.engines import sync
from tests.support.leftovers import eventually
from tests.support.tiny import parameters, perturb
from tests.support.trainers import started
from weight_sync import SyncError, Verdict, WeightSync, transaction
from weight_sync.transports import broadcast
from weight_sync.updaters.plugin import PluginUpdater

pytestmark = pytest.mark.contract

K, V = (f"model.layers.3.self_attn.{part}_proj.weight" for part in "kv")


def flip_a_bit(bucket):
    flipped = bucket[V].clone()
    flipped.view(torch.int32)[-1, -1] ^= 1  # in the part that only rank 1 holds
    return bucket | {V: flipped}


def swap(bucket):
    return bucket | {K: bucket[V], V: bucket[K]}


def drop(bucket):
    return {name: tensor for name, tensor in bucket.items() if name != V}


def intercept(monkeypatch, url, change):
    """Changes what is sent to one engine, after the trainer has digested it."""
    send = PluginUpdater.send

    async def changing(push, role, bucket):
        await send(push, role, change(bucket) if push.client.url == url else bucket)

    monkeypatch.setattr(PluginUpdater, "send", changing)


@pytest.mark.essential
@pytest.mark.parametrize(
    ("damage", "transport", "named"),
    [
        (flip_a_bit, "file", V),
        (flip_a_bit, "gloo", V),
        (swap, "file", f"{K}, {V}"),
        (drop, "gloo", V),
    ],
)
def test_damage_is_named_and_the_engine_serves_nothing(
    sharded, monkeypatch, damage, transport, named
):
    policy = perturb(sharded.tiny.load())
    with monkeypatch.context() as patch:
        intercept(patch, sharded.url, damage)
        with pytest.raises(SyncError, match=f"the trainer's in {named}. ") as failed:
            sync(sharded, target=policy, transport=transport)
    assert failed.value.reports[0].verdict is Verdict.WRONG

    # Any other trainer is refused too.
    with pytest.raises(SyncError, match=r"left the target in .* unverified"):
        sync(sharded, draft=sharded.tiny.load_draft())
    sharded.assert_serves_nothing()

    sync(sharded, target=policy, version=2)
    sharded.assert_serves(policy, "2")


@pytest.fixture
def pair(engine, shared_engine):
    return engine, shared_engine(engine.tiny)


def verdicts(weights, **models):
    return [report.verdict for report in asyncio.run(weights.sync(**models))]


def test_a_wrong_engine_is_left_out_while_the_other_goes_on(pair, monkeypatch, caplog):
    (good, bad), policy = pair, perturb(pair[0].tiny.load())
    weights = WeightSync([good.url, bad.url], transport="gloo")
    caplog.set_level("WARNING", "weight_sync")  # `specroll push` raises it for its process
    with monkeypatch.context() as patch:
        patch.setattr(broadcast, "_MAX_FAILURES", 0)  # so that each has its own copy to damage
        intercept(patch, bad.url, flip_a_bit)
        assert verdicts(weights, target=policy, version=1) == [Verdict.VERIFIED, Verdict.WRONG]
    assert weights.serving == [good.url]
    assert f"{bad.url} is out of service" in caplog.text
    good.assert_serves(policy, "1")

    assert verdicts(weights, target=policy, version=1) == [Verdict.VERIFIED] * 2
    bad.assert_serves(policy, "1")


@pytest.mark.parametrize("moment", ["before the sync", "file", "gloo"])
def test_a_hung_engine_is_left_out_and_reconciled_when_it_returns(pair, monkeypatch, moment):
    (good, hung), policy = pair, perturb(pair[0].tiny.load())
    transport = None if moment == "before the sync" else moment
    weights = WeightSync([hung.url, good.url], transport=transport, deadline_s=4)

    with ExitStack() as freeze, monkeypatch.context() as patch:
        if transport:
            intercept(patch, hung.url, lambda bucket: freeze.enter_context(hung.frozen()) or bucket)
        else:
            freeze.enter_context(hung.frozen())
        failed, verified = asyncio.run(weights.sync(target=policy, version=1))
        assert (failed.verdict, verified.verdict) == (Verdict.FAILED, Verdict.VERIFIED)
        assert failed.problem.startswith(hung.url)
        assert failed.problem.endswith("did not answer within 4 s.")
        good.assert_serves(policy, "1")

    # A draft alone cannot bring the other engine's target up to date.
    asyncio.run(weights.sync(draft=good.tiny.load_draft()))
    assert weights.serving == [good.url]
    hung.handshake()  # it has worked off what was waiting
    assert verdicts(weights, target=policy, version=1) == [Verdict.VERIFIED] * 2
    hung.assert_serves(policy, "1")


@pytest.mark.essential
def test_an_engine_that_dies_in_mid_push_is_reconciled_after_its_restart(
    pair, start_engine, monkeypatch
):
    (good, mortal), policy = pair, perturb(pair[0].tiny.load())
    weights = WeightSync([mortal.url, good.url], transport="gloo", bucket_bytes=400_000)
    verdicts(weights, target=policy, version=1)

    def die_midway(bucket):
        if V in bucket:
            mortal.close()
        return bucket

    with monkeypatch.context() as patch:
        intercept(patch, mortal.url, die_midway)
        assert verdicts(weights, target=perturb(policy), version=2) == [
            Verdict.FAILED,
            Verdict.VERIFIED,
        ]
    good.assert_serves(policy, "2")

    reborn = start_engine(good.tiny, port=mortal.port)
    restored, _ = asyncio.run(weights.sync(target=policy, version=2))
    assert f"target:{V}" in restored.drifted
    reborn.assert_serves(policy, "2")


def test_a_target_that_changed_behind_a_draft_sync_serves_nothing(engine):
    weights = WeightSync([engine.url])
    verdicts(weights, target=engine.tiny.model)
    engine.push_stock({V: torch.zeros(32, 64)})
    with pytest.raises(SyncError, match=f"has changed, in target:{V}"):
        verdicts(weights, draft=engine.tiny.load_draft())
    engine.assert_serves_nothing()


def killed_midway(url, tiny, transport, environment):
    os.environ.update(environment)

    def tensors():
        yield from islice(parameters(perturb(tiny.load())).items(), 60)
        os.kill(os.getpid(), signal.SIGKILL)

    asyncio.run(WeightSync([url], transport=transport, bucket_bytes=100_000).sync(target=tensors()))


@pytest.mark.parametrize("transport", ["file", "gloo"])
def test_after_a_trainer_is_killed_in_mid_push_the_next_sync_recovers(sharded, transport):
    tiny, before = sharded.tiny, sharded.weight_digests()
    with started(killed_midway, sharded.url, tiny, transport, dict(os.environ)) as trainer:
        trainer.join()
        assert trainer.exitcode == -signal.SIGKILL

    if transport == "file":  # which touches no engine until all is staged
        sharded.assert_serves(tiny.load())
        staging_dir = Path(sharded.handshake().staging_dir)
        assert eventually(lambda: not list(staging_dir.glob("push-*")))
    else:
        after = sharded.weight_digests()["target"]
        assert 0 < len(after & before["target"]) < len(after)
        with pytest.raises(SyncError, match="unverified"):
            sync(sharded, draft=tiny.load_draft())
        sharded.assert_serves_nothing()

    policy = perturb(tiny.load(), 0.002)
    sync(sharded, target=policy, version=1, transport=transport)
    sharded.assert_serves(policy, "1")


def test_a_sync_takes_over_from_another_client_that_died(engine):
    policy = perturb(engine.tiny.load())
    engine.stock.post("pause_generation", {})
    if versions.installed().has_update_sessions:
        engine.stock.post("begin_weight_update", {})
    engine.stock.send_list({V: torch.zeros(32, 64)}, flush_cache=False)
    with pytest.raises(SyncError, match="Another client is pushing"):
        sync(engine, draft=engine.tiny.load_draft())
    engine.assert_serves_nothing()
    sync(engine, target=policy, version=1)
    engine.assert_serves(policy, "1")


def test_another_client_clears_the_dirty_mark_only_with_a_whole_target(
    engine, monkeypatch, tmp_path
):
    tensors, draft = parameters(perturb(engine.tiny.load())), engine.tiny.load_draft()
    with monkeypatch.context() as patch:
        intercept(patch, engine.url, flip_a_bit)
        with pytest.raises(SyncError, match="differs"):
            sync(engine, target=tensors)
    engine.push_stock({K: tensors[K]})
    with pytest.raises(SyncError, match="unverified"):
        sync(engine, draft=draft)
    engine.stock.push("send_flattened", tensors, tmp_path, bucket_bytes=400_000)
    assert sync(engine, draft=draft)[0].verdict is Verdict.VERIFIED


def test_paused_engines_do_not_wait_out_a_stragglers_deadline(pair, monkeypatch):
    (good, hung), policy = pair, perturb(pair[0].tiny.load())
    monkeypatch.setattr(transaction, "_STRAGGLER_S", 1.0)
    monkeypatch.setitem(broadcast._PATIENCE_S, "gloo", 1.0)
    with ExitStack() as freeze:
        intercept(
            monkeypatch, hung.url, lambda bucket: freeze.enter_context(hung.frozen()) or bucket
        )
        failed, _ = sync(hung, good, target=policy, version=1, transport="gloo")
    assert failed.problem == f"{hung.url} fell far behind the other engines."
    good.assert_serves(policy, "1")


def test_a_sleeping_engine_is_not_touched(qwen3, shared_engine):
    engine = shared_engine(qwen3)
    engine.stock.post("release_memory_occupation", {})
    with pytest.raises(SyncError, match="weights are released"):
        sync(engine, draft=qwen3.load_draft())
    engine.stock.post("resume_memory_occupation", {})
    assert sync(engine, draft=qwen3.load_draft())[0].verdict is Verdict.VERIFIED


def test_an_iterator_that_fails_midway_leaves_no_half_updated_engine_serving(engine):
    def tensors():
        yield from islice(parameters(perturb(engine.tiny.load())).items(), 60)
        raise OSError("the trainer's disk")

    weights = WeightSync([engine.url], transport="gloo", bucket_bytes=100_000)
    verdicts(weights, target=engine.tiny.model)
    with pytest.raises(OSError, match="the trainer's disk"):
        verdicts(weights, target=tensors())
    assert weights.serving == []
    engine.assert_serves_nothing()


def test_the_engine_keeps_staged_files_mapped_until_they_are_deleted(sharded):
    weights = WeightSync([sharded.url], transport="file")
    verdicts(weights, target=perturb(sharded.tiny.load()))
    maps = [Path(f"/proc/{process.pid}/maps") for process in sharded.children()]
    assert sum("/push-" in file.read_text() for file in maps) == 2
    weights.close()
    assert eventually(lambda: not any("/push-" in file.read_text() for file in maps))
