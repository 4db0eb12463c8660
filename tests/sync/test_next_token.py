"""`verified` means that the next token comes from these weights."""

import asyncio

import pytest

from specroll.monitor.doctor import Doctor
from tests.support import patches
from tests.support.engines import sync
from weight_sync import Verdict, WeightSync

pytestmark = pytest.mark.contract

NORM = "model.layers.0.input_layernorm.weight"


@pytest.mark.parametrize("options", [{}, {"draft": None}], ids=["eagle3", "no-draft"])
def test_a_cache_that_another_client_left_stale_is_flushed(shared_engine, qwen3, options):
    engine, policy = shared_engine(qwen3, **options), qwen3.load()
    weights, weight = WeightSync([engine.url]), policy.state_dict()[NORM]
    asyncio.run(weights.sync(target=policy))
    engine.push_stock({NORM: 1.5 * weight})
    engine.greedy(1)
    engine.push_stock({NORM: weight}, flush_cache=False)
    engine.stock.post("continue_generation", {})

    assert not asyncio.run(weights.is_intact())
    alarms = asyncio.run(Doctor([engine.client], qwen3.model, None).examine()).alarms
    assert [alarm.name for alarm in alarms] == ["stale-cache"]
    (report,) = asyncio.run(weights.sync(target=policy))
    assert (report.verdict, report.had_stale_cache) == (Verdict.VERIFIED, True)
    engine.assert_serves(policy)
    assert not sync(engine, target=policy)[0].had_stale_cache


def test_a_drafts_buffers_survive_an_offload(start_engine, qwen3, tmp_path):
    draft = qwen3.load_draft()
    # With another context than the target's, it has a RoPE table of its own.
    own_table = type(draft)(**vars(draft) | {"config": draft.config.with_context(2048)})
    own_table.save(tmp_path / "draft")
    engine = start_engine(qwen3, draft=tmp_path / "draft", setup=patches.lose_weights_in_an_offload)
    before = engine.accept_length()
    engine.stock.post("release_memory_occupation", {})
    engine.stock.post("resume_memory_occupation", {})
    sync(engine, target=qwen3.model, draft=own_table)
    assert engine.accept_length() == before
