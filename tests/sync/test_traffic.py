"""What a sync reads and sends: once for many engines, and only what they lack."""

import asyncio
from pathlib import Path

import pytest
import torch

from sglang_bridge.protocol import DigestsQuery, WeightDigests
from sglang_bridge.weights.broadcast import Group
from tests.support import patches
from tests.support.tiny import parameters, perturb
from tests.support.trainers import on_ranks
from tests.sync.test_sources import under_fsdp2
from weight_sync import SyncError, Verdict, WeightSync
from weight_sync.sources.hf import ModuleSource
from weight_sync.updaters.plugin import PluginUpdater

pytestmark = pytest.mark.contract

V = "model.layers.3.self_attn.v_proj.weight"


def size_of(policy):
    return sum(tensor.nbytes for tensor in parameters(policy).values())


def nudge(policy, share, seed):
    """Changes a share of the elements, as an optimizer step does in bf16."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in parameters(policy).values():
        tensor += 0.003 * (torch.rand(tensor.shape, generator=generator) < share)
    return policy


def verified(weights, **models):
    reports = asyncio.run(weights.sync(**models))
    assert {report.verdict for report in reports} == {Verdict.VERIFIED}
    return reports


def test_engines_share_one_broadcast(engine, sharded, monkeypatch):
    sent, send = [], Group.send

    def noting(group, tensors, device):
        sent.append((group.join_request.group, sum(t.nbytes for t in tensors.values())))
        send(group, tensors, device)

    monkeypatch.setattr(Group, "send", noting)
    weights = WeightSync([engine.url, sharded.url], transport="gloo", bucket_bytes=400_000)
    policy = engine.tiny.load()
    for version in (1, 2):
        verified(weights, target=perturb(policy), version=version)
    assert sum(size for _, size in sent) == 2 * size_of(policy)
    assert len({group for group, _ in sent}) == 1
    for one in (engine, sharded):
        one.assert_serves(policy, "2")


@pytest.mark.parametrize("transport", ["file", "gloo"])
def test_buckets_that_did_not_change_stay_behind(engine, transport):
    weights = WeightSync([engine.url], transport=transport, bucket_bytes=100_000)
    policy = engine.tiny.load()
    parameters(policy)[V].add_(0.01)
    (report,) = verified(weights, target=policy)
    assert 0 < report.sent_bytes <= 100_000
    engine.assert_serves(policy)


@pytest.mark.essential
@pytest.mark.parametrize("transport", ["file", "gloo"])
def test_a_delta_carries_what_changed(engine, sharded, transport):
    weights = WeightSync(
        [engine.url, sharded.url], transport=transport, bucket_bytes=400_000, delta=True
    )
    policy = perturb(engine.tiny.load())

    def share_sent(version):
        return verified(weights, target=policy, version=version)[0].sent_bytes / size_of(policy)

    assert share_sent(1) == 1
    for version in (2, 3):
        nudge(policy, 0.02, version)
        # Each change has a position and a value, for each of the two layouts.
        assert share_sent(version) == pytest.approx(4 * 0.02, rel=0.2)
    perturb(policy)
    assert share_sent(4) == 1
    nudge(policy, 0.02, 5)
    assert share_sent(5) < 0.1
    for one in (engine, sharded):
        one.assert_serves(policy, "5")


def test_an_engine_that_changed_gets_whole_tensors_in_place_of_a_delta(engine):
    weights = WeightSync([engine.url], bucket_bytes=100_000, delta=True)
    policy = perturb(engine.tiny.load())
    verified(weights, target=policy)
    engine.push_stock({V: torch.zeros(32, 64)})
    (report,) = verified(weights, target=nudge(policy, 0.02, 0))
    assert report.drifted == (f"target:{V}",)
    engine.assert_serves(policy)


@pytest.mark.parametrize("deltas_before", [0, 2])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_delta_that_is_not_finite_is_refused_each_time(engine, bad, deltas_before):
    weights, policy = WeightSync([engine.url], delta=True), perturb(engine.tiny.load())
    for seed in range(1 + deltas_before):
        verified(weights, target=nudge(policy, 0.02, seed))
    good, parameters(policy)[V][3, 5] = parameters(policy)[V][3, 5].item(), bad
    for _ in range(2):  # the second time, the value is no change from the trainer's copy
        with pytest.raises(SyncError, match=f"{V} holds NaN or infinity"):
            asyncio.run(weights.sync(target=policy))
    parameters(policy)[V][3, 5] = good
    engine.assert_serves(policy)
    verified(weights, target=nudge(policy, 0.02, 9))
    engine.assert_serves(policy)


def test_a_damaged_delta_is_caught_and_repaired(engine, monkeypatch):
    damage_and_repair(engine, monkeypatch)


def test_a_delta_that_is_read_back_as_it_is_written_is_proved_too(qwen3, start_engine, monkeypatch):
    engine = start_engine(qwen3, setup=patches.use_the_host_loops)
    weights, policy = damage_and_repair(engine, monkeypatch)
    (report,) = verified(weights, target=nudge(policy, 0.02, 2))
    assert report.sent_bytes < 0.1 * size_of(policy)
    engine.assert_serves(policy)
    assert engine.log.read_text().count("one-pass") == 2


def damage_and_repair(engine, monkeypatch):
    weights, policy = WeightSync([engine.url], delta=True), perturb(engine.tiny.load())
    verified(weights, target=policy)
    send = PluginUpdater.send

    async def damaging(updater, role, bucket):
        positions = next(t for name, t in bucket.items() if name.endswith(".positions"))
        positions[0] = 2**30
        await send(updater, role, bucket)

    with monkeypatch.context() as patch:
        patch.setattr(PluginUpdater, "send", damaging)
        with pytest.raises(SyncError, match=r"in model\.embed_tokens"):
            verified(weights, target=nudge(policy, 0.02, 0))
    engine.assert_serves_nothing()
    (report,) = verified(weights, target=nudge(policy, 0.02, 1))
    assert report.sent_bytes == size_of(policy)
    engine.assert_serves(policy)
    return weights, policy


def count_passes(url, tiny, transport):
    passes, tensors = [], ModuleSource.tensors

    def counting(source, served):
        passes[-1] += 1
        return tensors(source, served)

    ModuleSource.tensors = counting
    policy, weights = under_fsdp2(tiny.load()), WeightSync([url], transport=transport)
    for poison in (0.001, 0.001, torch.nan):
        passes.append(0)
        if poison == 0.001 or torch.distributed.get_rank() == 1:
            policy.lm_head.weight.detach().to_local().add_(poison)
        try:
            verified(weights, target=policy)
        except SyncError:
            passes.append("refused")
    return passes


@pytest.mark.parametrize(("transport", "first"), [("file", 1), ("gloo", 2)])
def test_a_sharded_policy_is_gathered_once(engine, transport, first):
    passes = on_ranks(2, count_passes, engine.url, engine.tiny, transport)
    assert passes == [[first, 1, 1, "refused"]] * 2
    assert engine.greedy(4)  # the NaN was found before any write


def test_staged_files_are_overwritten_until_they_are_closed(engine):
    weights, policy = WeightSync([engine.url], transport="file"), engine.tiny.load()
    folder, inodes = Path(engine.handshake().staging_dir), []
    for _ in range(2):
        verified(weights, target=perturb(policy))
        inodes.append([(file, file.stat().st_ino) for file in folder.glob("push-*/*")])
    assert inodes[0] == inodes[1] != []
    engine.assert_serves(policy)
    weights.close()
    assert not list(folder.glob("push-*"))

    fleeting = WeightSync([engine.url], transport="file", keep_staged=False)
    verified(fleeting, target=perturb(policy))
    assert not list(folder.glob("push-*"))


def scan_a_tensor_at_a_time():
    from sglang_bridge.plugin import live_model, scans

    live_model._CPU_SCAN_BYTES, scans._SLICE_S = 1, 0


def test_digests_come_in_slices_and_never_mix_two_models(qwen3, start_engine):
    engine = start_engine(qwen3, setup=scan_a_tensor_at_a_time)

    def ask(scan=None):
        return asyncio.run(engine.client.ask(DigestsQuery(scan=scan), WeightDigests))

    assert asyncio.run(engine.client.weight_digests()) == ask()
    assert all(ask("mine").is_partial for _ in range(9))
    assert engine.greedy(4)
    engine.push_stock(parameters(perturb(qwen3.load())))
    assert ask("mine") == ask()
