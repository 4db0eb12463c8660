"""An engine with two ranks of DP attention, each of which runs its own requests."""

import asyncio

import pytest

from rollout import Prompt, RolloutManager, RolloutSettings
from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from specroll.monitor.doctor import Doctor
from tests.support import task
from tests.support.engines import sync
from tests.support.tiny import perturb, question, with_new_map
from weight_sync import SyncError, Verdict, WeightSync

pytestmark = pytest.mark.contract


def dp_flags():
    is_old = not versions.installed().resolves_settings
    return ("--dp-size", "2", "--enable-dp-attention") if is_old else ("--attn-dp-size", "2")


@pytest.fixture
def engine(shared_engine, qwen3):
    return shared_engine(qwen3, tensor_parallel=2, extra_flags=dp_flags())


def test_both_ranks_are_verified_and_counted(engine, qwen3):
    weights, policy = WeightSync([engine.url]), perturb(qwen3.load())
    draft, before = with_new_map(qwen3.load_draft()), engine.handshake()
    for version in (1, 2):
        (report,) = asyncio.run(weights.sync(target=policy, draft=draft, version=version))
        assert (report.verdict, report.restarted) == (Verdict.VERIFIED, False)
    assert {engine.handshake().instance for _ in range(8)} == {before.instance}

    options = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
    replies = [engine.generate(qwen3.prompts(1), dp_rank=rank, **options)[0] for rank in (0, 1)]
    counted = AcceptCounts.binned(engine.handshake().accept_histogram)
    live = counted.since(AcceptCounts.binned(before.accept_histogram))
    assert live.verify_steps == sum(reply.counts.verify_steps for reply in replies)
    assert replies[0].log_probs == pytest.approx(replies[1].log_probs, abs=1e-4)
    assert live.accept_length > 1.5
    engine.assert_serves(policy, "2")


def test_doctor_probes_it_and_names_a_fault_on_the_second_rank(engine, qwen3):
    doctor = Doctor([engine.client], qwen3.model, qwen3.load_draft())
    report = asyncio.run(doctor.examine())
    assert (report.alarms, report.fleet[0].probe.accept_length > 1.5) == ([], True)

    name = "model.layers.3.self_attn.o_proj.weight"
    weight = qwen3.load().state_dict()[name]
    with engine.stock.session():
        engine.stock.send_to_each([{name: weight}, {name: -weight}])
    (alarm,) = asyncio.run(doctor.repair(asyncio.run(doctor.examine()))).alarms
    assert (alarm.name, name in alarm.evidence, alarm.repaired) == ("target-corrupted", True, True)


def test_an_episode_stays_on_its_rank(engine, qwen3, monkeypatch):
    sample, requests = EngineClient.sample, []

    async def recording(client, prompt, **options):
        reply = await sample(client, prompt, **options)
        requests.append((prompt, reply.meta["dp_rank"], reply.meta["cached_tokens"]))
        return reply

    monkeypatch.setattr(EngineClient, "sample", recording)
    settings = RolloutSettings(tool_choice="required", samples_per_prompt=1, max_response_tokens=80)
    manager = RolloutManager(qwen3.model, settings, tools=[task.add])
    prompts = [Prompt(question(a, 1)) for a in range(5)]
    groups = asyncio.run(manager.rollout([engine.url], prompts))

    used = []
    for (episode,) in groups:
        start = episode.prompt_tokens
        first, *later = (one for one in requests if one[0][: len(start)] == start)
        assert later
        assert all(rank == first[1] and cached >= len(start) for _, rank, cached in later)
        used.append(first[1])
    assert sorted(used) == [0, 0, 0, 1, 1]


@pytest.mark.sglang("has_cpu_speculation")
def test_ranks_agree_on_a_depth_even_while_one_is_idle(engine, start_engine, qwen3):
    adaptive = start_engine(qwen3, tensor_parallel=2, extra_flags=dp_flags(), adaptive_steps=True)
    options = {"temperature": 0, "max_new_tokens": 48, "ignore_eos": True}
    for count, rank in ((1, 1), (5, None), (2, 0)):
        own, fixed = (
            e.generate(qwen3.prompts(count), dp_rank=rank, **options) for e in (adaptive, engine)
        )
        assert [reply.tokens for reply in own] == [reply.tokens for reply in fixed]
        assert any(reply.counts.idle_steps for reply in own) or count != 1
    assert adaptive.accept_length() == engine.accept_length()  # a probe on one rank pins both
    for handshake, adapts in ((adaptive.handshake(), True), (engine.handshake(), False)):
        assert (handshake.draft.adapts, handshake.decode_stats.plain_s > 0) == (adapts, True)


def test_ranks_that_take_control_requests_apart_are_refused(start_engine, qwen3):
    flags = (*dp_flags(), "--enable-dp-attention-local-control-broadcast")
    engine = start_engine(qwen3, tensor_parallel=2, extra_flags=flags)
    with pytest.raises(SyncError, match="local-control-broadcast"):
        sync(engine, target=qwen3.model)
    engine.assert_serves(qwen3.load())
