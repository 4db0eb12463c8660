"""The rollout function alone, with no hook in the trainer."""

import asyncio
from copy import copy
from dataclasses import replace

import pytest
import ray
import wandb

from sglang_bridge.router import add_worker, engines_behind, remove_worker
from specroll import ConfigError, HealthError
from specroll.slime import hooks, shared_store, store_actor
from specroll.slime.samples import flattened
from specroll.slime.settings import INIT, ROLLOUT, TRAIN_STEP
from tests.monitoring.test_repair import zero_the_draft
from tests.slime import launch
from tests.slime.launch import make_args
from tests.support.runs import read_lines, wandb_records
from tests.support.tiny import parameters, perturb, with_new_map
from weight_sync import EngineReport, Verdict


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.setattr(hooks, "_rollout_hooks", None)


def push_without_flush(engine, tiny):
    engine.stock.post("pause_generation", {"mode": "in_place"})
    with engine.stock.session():
        engine.stock.send_list(parameters(tiny.load()), flush_cache=False)
    engine.stock.post("continue_generation", {})


def has_old_cache(engine):
    return asyncio.run(engine.client.weight_digests([])).stale_cache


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
        row = hooks.generate_rollout(args, 0, None).metrics
        assert not [key for key in row if "verified" in key]  # no trainer has compared them
        return row["sync/agreeing_engines"], set(asyncio.run(engines_behind([router.url])))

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


def test_an_engine_that_a_failed_job_took_off_the_router_returns_in_the_next(
    qwen3, shared_engine, start_router
):
    engines = [shared_engine(qwen3) for _ in range(2)]
    router = start_router(*engines)
    args = make_args(qwen3, router.url)
    hooks.generate_rollout(args, 0, None)
    wrong = EngineReport(engines[1].url, Verdict.WRONG)
    asyncio.run(hooks._rollout_hooks.engines._update_router([wrong]))
    assert asyncio.run(engines_behind([router.url])) == [engines[0].url]
    assert hooks.generate_rollout(copy(args), 0, None).metrics["sync/agreeing_engines"] == 2
    assert len(asyncio.run(engines_behind([router.url]))) == 2


@pytest.mark.parametrize("algorithm", ["EAGLE3", "EAGLE"])
def test_a_cache_that_slime_keeps_on_purpose_is_flushed_only_for_a_repair(
    qwen3, shared_engine, algorithm
):
    engine = shared_engine(qwen3)
    flags = {"sglang_speculative_algorithm": algorithm, "flush_cache_interval": 4}
    flags |= {"sglang_speculative_draft_model_path": None} if algorithm == "EAGLE" else {}
    args = make_args(qwen3, engine.url, **flags)
    hooks.generate_rollout(args, 0, None)
    push_without_flush(engine, qwen3)
    row = hooks.generate_rollout(args, 1, None).metrics
    assert (has_old_cache(engine), row["health/alarms"], row["sync/agreeing_engines"]) == (
        True,
        0,
        1,
    )

    zero_the_draft(engine)
    row = hooks.generate_rollout(args, 2, None).metrics
    assert (row["health/repairs"], row["spec/accept_length"] > 2) == (
        (1, True) if algorithm == "EAGLE3" else (0, False)
    )


@pytest.mark.parametrize(("interval", "served"), [(4, [1, 1, 2]), (0, [1, 1, 2]), (1, [1, 2, 2])])
def test_a_new_draft_waits_for_slimes_next_flush(qwen3, shared_engine, cluster, interval, served):
    engine, draft = shared_engine(qwen3), qwen3.load_draft()
    args = make_args(qwen3, engine.url, [ROLLOUT, INIT, TRAIN_STEP], flush_cache_interval=interval)
    args.rollout_session_id = None  # so the store is this engine's own
    rows = [hooks.generate_rollout(args, 0, None).metrics]
    try:
        shared_store.publish_draft(replace(with_new_map(draft), version=2))
        push_without_flush(engine, qwen3)
        rows.append(hooks.generate_rollout(args, 9, None).metrics)
        assert has_old_cache(engine) == (interval != 1)
        if interval:
            engine.stock.post("flush_cache", {})
        rows.append(hooks.generate_rollout(args, 10, None).metrics)
    finally:
        ray.kill(store_actor._actor(store_actor._router))
    assert [row["sync/draft_version"] for row in rows] == served


class Unprintable:
    def __str__(self):
        raise ValueError


def odd_samples(args, *arguments, **options):
    output = launch.roll_out(args, *arguments, **options)
    for sample in flattened(output.samples):
        vars(sample).update(args.oddities)
    return output


@pytest.mark.parametrize(
    ("oddities", "failed"),
    [
        ({"status": "completed", "metadata": None}, []),
        ({"reward": float("nan")}, []),
        ({"spec_info": None}, ["the samples' speculation counts"]),
        ({"loss_mask": ["1"]}, ["the samples' metrics"]),
        ({"label": Unprintable()}, ["the table of episodes"]),
    ],
)
def test_no_sample_makes_the_metrics_end_a_run(qwen3, shared_engine, tmp_path, oddities, failed):
    settings = {"chain": {"rollout_function": f"{__name__}.odd_samples"}, "out": str(tmp_path)}
    settings["monitor"] = {"on_alarm": "stop", "probe_prompts": 1, "probe_tokens": 16}
    args = make_args(qwen3, shared_engine(qwen3).url, settings=settings, oddities=oddities)
    output = hooks.generate_rollout(args, 0, None)
    events = read_lines(next(tmp_path.glob("*/events.jsonl")))
    assert [(e["name"], e["engine"]) for e in events] == [("metrics-failed", f) for f in failed]
    assert (len(output.samples), output.metrics["spec/accept_length"] > 2) == (2, True)
    assert ("rollout/response_length" in output.metrics) == ("loss_mask" not in oddities)


def test_a_folder_that_cannot_be_made_is_reported_and_ends_no_run(
    qwen3, shared_engine, tmp_path, capfd
):
    (tmp_path / "file").touch()
    args = make_args(qwen3, shared_engine(qwen3).url, settings={"out": str(tmp_path / "file")})
    assert hooks.generate_rollout(args, 0, None).metrics["health/alarms"] == 1
    assert "metrics-failed on the run folder" in capfd.readouterr().err


def test_another_kind_of_draft_is_monitored_and_left_alone(qwen3, shared_engine):
    flags = {"sglang_speculative_algorithm": "EAGLE", "sglang_speculative_draft_model_path": None}
    engine = shared_engine(qwen3)
    zero_the_draft(engine)
    before = engine.weight_digests()
    row = hooks.generate_rollout(make_args(qwen3, engine.url, **flags), 0, None).metrics
    assert row["spec/probe_accept_length"] < 1.1
    assert (row["health/alarms"], row["health/repairs"]) == (1, 0)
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

    assert ("spec/probe_accept_length" in row, row["health/open_alarms"]) == (False, 1)
    assert (prefill.handshake().accept_histogram, decode.weight_digests()) == before


def test_an_engine_without_the_plugin_stops_the_run_at_its_start(qwen3, start_engine):
    with pytest.raises(ConfigError, match="Install specroll beside SGLang"):
        hooks.generate_rollout(make_args(qwen3, start_engine(qwen3, plugin=False).url), 0, None)
