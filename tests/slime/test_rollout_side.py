"""The rollout function alone, with no hook in the trainer."""

import asyncio

import pytest
import wandb

import specroll.slime as hooks
from sglang_bridge.router import add_worker, engines_behind, remove_worker
from specroll import ConfigError, HealthError
from specroll.slime.samples import flattened
from tests.monitoring.test_repair import zero_the_draft
from tests.slime import launch
from tests.slime.launch import make_args
from tests.support.runs import read_lines, wandb_records
from tests.support.tiny import parameters, perturb, with_new_map


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.setattr(hooks, "_rollout_hooks", None)


def test_a_draft_lost_in_an_offload_is_restored_before_training_and_evaluation(
    qwen3, shared_engine, tmp_path
):
    engine = shared_engine(qwen3)
    args = make_args(qwen3, engine.url, settings={"out": str(tmp_path / "out")})
    with wandb.init(dir=tmp_path):
        hooks.generate_rollout(args, 0, None)
        zero_the_draft(engine)
        evaluated = hooks.generate_rollout(args, 0, None, evaluation=True).data["set"]["samples"]
        zero_the_draft(engine)
        output = hooks.generate_rollout(args, 1, None)

    assert (output.metrics["health/alarms"], output.metrics["health/repairs"]) == (1, 2)
    assert output.metrics["spec/accept_length"] > 2
    assert output.metrics["engine/0/spec/accept_rate_pos/3"] > 0
    for finished in (evaluated, flattened(output.samples)):
        infos = [sample.spec_info for sample in finished]
        assert (
            sum(i.spec_accept_token_num for i in infos)
            > sum(i.spec_draft_token_num for i in infos) / 3
        )
    records = list(wandb_records(tmp_path))
    assert [r.alert.title for r in records if r.HasField("alert")] == [f"draft-lost: {engine.url}"]
    assert "spec/accept_length" in {
        r.metric.name for r in records if r.metric.step_metric == "rollout/step"
    }
    assert len(read_lines(next(tmp_path.glob("out/*/metrics.jsonl")))) == 2


def test_a_wrong_engine_leaves_the_router_and_a_replaced_one_gets_the_draft(
    qwen3, start_engine, start_router, tmp_path
):
    engines, served = [start_engine(qwen3) for _ in range(3)], with_new_map(qwen3.load_draft())
    served.save(tmp_path / "draft")
    router, odd = start_router(*engines), engines[2]
    args = make_args(qwen3, router.url, sglang_speculative_draft_model_path=str(tmp_path / "draft"))

    def iterate():
        verified = hooks.generate_rollout(args, 0, None).metrics["sync/verified_engines"]
        return verified, set(asyncio.run(engines_behind([router.url])))

    assert iterate() == (3, {engine.url for engine in engines})
    odd.push_stock(parameters(perturb(qwen3.load())), selector="target")
    assert iterate() == (2, {engine.url for engine in engines[:2]})
    odd.push_stock(parameters(qwen3.load()), selector="target")
    assert iterate() == (3, {engine.url for engine in engines})

    odd.close()
    engines[2] = start_engine(qwen3)
    asyncio.run(remove_worker(router.url, odd.url))
    asyncio.run(add_worker(router.url, engines[2].url))
    assert iterate() == (3, {engine.url for engine in engines})
    assert engines[2].weight_digests() == engines[0].weight_digests()

    engines[2].close()
    engines[1].push_stock(parameters(perturb(qwen3.load())), selector="target")
    with pytest.raises(HealthError, match="no majority"):
        iterate()


def test_another_kind_of_draft_is_monitored_and_left_alone(qwen3, shared_engine):
    flags = {"sglang_speculative_algorithm": "EAGLE", "sglang_speculative_draft_model_path": None}
    engine = shared_engine(qwen3)
    zero_the_draft(engine)
    before = engine.weight_digests()
    row = hooks.generate_rollout(make_args(qwen3, engine.url, **flags), 0, None).metrics
    assert (row["spec/accept_length"] < 1.1, row["health/alarms"], row["health/repairs"]) == (
        True,
        1,
        0,
    )
    assert engine.weight_digests() == before


def test_engines_for_prefill_and_decode_are_monitored_and_get_no_request_or_push(
    qwen3, shared_engine, start_router, monkeypatch
):
    """Regular engines pose as the two kinds, which need RDMA between them."""
    prefill, decode = shared_engine(qwen3), shared_engine(qwen3)
    router = start_router(prefill, decode, disaggregated=True)
    zero_the_draft(decode)
    before = prefill.handshake().accept_histogram, decode.weight_digests()
    monkeypatch.setattr(launch, "engine_url", lambda args: decode.url)

    args = make_args(qwen3, router.url, rollout_batch_size=6, prefill_num_servers=1)
    row = hooks.generate_rollout(args, 0, None).metrics

    assert (row["spec/accept_length"] < 1.1, row["health/open_alarms"]) == (True, 1)
    assert (prefill.handshake().accept_histogram, decode.weight_digests()) == before


def test_an_engine_without_the_plugin_stops_the_run_at_its_start(qwen3, start_engine):
    with pytest.raises(ConfigError, match="Install specroll beside SGLang"):
        hooks.generate_rollout(make_args(qwen3, start_engine(qwen3, plugin=False).url), 0, None)
