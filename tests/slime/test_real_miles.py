"""miles' own rollouts, samples, router and batches against real engines."""

import argparse
import asyncio
import socket
import sys
import threading
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import ray
import torch
import uvicorn

from specroll import HealthError
from specroll.slime import hooks
from specroll.slime.samples import METADATA_KEY, flattened
from specroll.slime.settings import HOOKS, ROLLOUT
from tests.slime.launch import join_ray, make_args
from tests.support import task
from tests.support.tiny import parameters, perturb
from tests.support.trainers import on_ranks

pytestmark = [
    pytest.mark.miles,
    pytest.mark.skipif(not find_spec("miles"), reason="needs a checkout of miles on PYTHONPATH"),
]

TOOLS = {
    "tools": [f"{task.__file__}:add"],
    "rollout": {"tool_choice": "required", "parallel_calls": False, "max_turns": 2},
    "draft": {"time_share": 0},
}


async def reward(args, sample, **_):
    return float(len(sample.response))


def miles(name):
    return import_module(f"miles.{name}")


@pytest.fixture
def engine(keyless_engine):
    return keyless_engine


@pytest.fixture
def launch(qwen3, prompt_file, monkeypatch):
    monkeypatch.setattr(hooks, "_rollout_hooks", None)
    monkeypatch.setattr(sys, "argv", ["train.py", "--rollout-batch-size", "2"])
    add_flags = miles("utils.arguments").get_miles_extra_args_provider()
    defaults = vars(add_flags(argparse.ArgumentParser()).parse_args())

    def args_and_data(url, used, settings=(), **flags):
        given = {
            "prompt_data": prompt_file,
            "label_key": "label",
            "apply_chat_template": True,
            "over_sampling_batch_size": 2,
            "custom_rm_path": f"{__name__}.reward",
            "rollout_num_gpus": 1,
            "sglang_dp_size": 1,
            "sglang_router_policy": None,
            "multi_lora": False,
        }
        own = make_args(qwen3, url, used, {"chain": {}, **dict(settings)}, **given | flags)
        args = argparse.Namespace(**defaults | vars(own))
        miles("utils.http_utils").init_http_client(args)
        return args, miles("rollout.data_source").RolloutDataSourceWithBuffer(args)

    return args_and_data


def through_miles(args, data, rollout_id, evaluation=False):
    """Loads and calls the rollout hook as miles' rollout manager does."""
    types, calls = miles("rollout.base_types"), miles("rollout.inference_rollout.compatibility")
    function = calls.load_rollout_function(
        types.RolloutFnConstructorInput(args, data), args.rollout_function_path
    )
    kind = types.RolloutFnEvalInput if evaluation else types.RolloutFnTrainInput
    return calls.call_rollout_function(function, kind(rollout_id))


def evaluation_set(args):
    rows = {"path": args.prompt_data + "@[:2]", "input_key": "input", "label_key": "label"}
    sampling = {"n_samples_per_eval_prompt": 1, "temperature": 1.0, "top_p": 1.0, "top_k": -1}
    config = miles("utils.eval_config").EvalDatasetConfig
    return config(name="set", max_response_len=16, **rows, **sampling)


@pytest.mark.parametrize("legacy", ["0", "1"])
def test_the_default_rollout_trains_and_evaluates(
    engine, start_router, launch, monkeypatch, legacy
):
    monkeypatch.setenv("MILES_USE_LEGACY_ROLLOUT_V1", legacy)
    args, data = launch(start_router(engine).url, [ROLLOUT])
    args.eval_datasets = [evaluation_set(args)]
    output = through_miles(args, data, 0)
    evaluated = through_miles(args, data, 0, evaluation=True).data["set"]["samples"]

    assert (output.metrics["spec/accept_length"] > 2, output.metrics["health/alarms"]) == (True, 0)
    for samples in (list(flattened(output.samples)), evaluated):
        assert {type(sample) for sample in samples} == {miles("utils.types").Sample}
        assert sum(sample.spec_info.spec_accept_rate for sample in samples) > 0
    assert len(hooks._rollout_hooks.functions._objects) == (legacy == "0")


def test_the_fully_asynchronous_rollout_knows_the_weight_version(engine, start_router, launch):
    """It drops stale samples by that version, which miles gives only to a class."""
    args, data = launch(start_router(engine).url, [ROLLOUT], fully_async=True)
    engine.stock.in_buckets(engine.stock.send_list, parameters(engine.tiny.load()), "5", 2**30)
    try:
        row = through_miles(args, data, 0).metrics
    finally:
        (rollout,) = hooks._rollout_hooks.functions._objects.values()
        rollout._worker.get_loop().call_soon_threadsafe(rollout._worker.cancel)
        rollout.state.aborted = True
    assert (row["sync/target_version"], row["rollout/fully_async/avg_staleness"]) == (5, 0)


def score_with_miles(cluster, tiny, args, samples):
    """Returns, for each format of miles' batches, the largest gap to the engine's log-probs."""
    from tests.slime import replay

    join_ray(*cluster)
    torch.cuda.current_device, torch.Tensor.cuda = lambda: "cpu", lambda tensor: tensor
    alone = SimpleNamespace(rank=0, size=1)
    miles("backends.training_utils.parallel").set_parallel_state(
        SimpleNamespace(tp=alone, cp=alone)
    )
    model, lengths = replay.build(tiny, tp=1), [len(sample.tokens) for sample in samples]
    hooks.before_log_prob(args, [model], "")
    columns = {
        "tokens": [torch.tensor(sample.tokens) for sample in samples],
        "loss_masks": [torch.tensor(sample.loss_mask) for sample in samples],
        "total_lengths": lengths,
        "response_lengths": [sample.response_length for sample in samples],
        "max_seq_lens": [max(lengths) + 3] * len(samples),
    }
    feed = SimpleNamespace(get_next=lambda keys: dict(columns), rollout_data={})
    gaps = {}
    for form in ("thd", "bshd"):
        batch = miles("backends.training_utils.data").get_batch(feed, ["tokens"], 4, form)
        ends, longest = batch.get("cu_seqlens"), max(lengths)
        sizes = {"max_seqlen_q": longest, "max_seqlen_kv": longest}
        packed = None if ends is None else replay.PackedSeqParams(form, ends, ends, **sizes)
        with torch.no_grad():
            logits = model(
                input_ids=batch["tokens"],
                position_ids=None,
                attention_mask=None,
                packed_seq_params=packed,
            )
        rows = logits if packed is None else logits[0, : sum(lengths)].split(lengths)
        found = []
        for sample, row in zip(samples, rows, strict=True):
            tokens = torch.tensor(sample.tokens)
            scores = row[: len(tokens) - 1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
            gap = scores[-sample.response_length :] - torch.tensor(sample.rollout_log_probs)
            found.append(float((gap * torch.tensor(sample.loss_mask)).abs().max()))
        gaps[form] = max(found)
    return gaps


def test_tool_calls_become_samples_that_miles_batches_score_as_the_engine_did(
    engine, start_router, launch, cluster
):
    args, data = launch(start_router(engine).url, HOOKS, TOOLS, rollout_max_response_len=96)
    samples = list(flattened(through_miles(args, data, 0).samples))

    completed = [sample for sample in samples if sample.status.value == "completed"]
    for sample in completed:
        sample.validate()
        (call,) = sample.metadata[METADATA_KEY]["tool_calls"]
        assert f"tool\n{sum(call['arguments'].values())}<|im_end|>" in sample.response
        assert 0 < sum(sample.loss_mask) < sample.response_length
        assert (len(sample.weight_versions), sample.reward) == (2, len(sample.response))
        assert 0 < sample.spec_info.spec_accept_rate <= 1
    assert completed

    here = (cluster[0], ray.get_runtime_context().namespace)
    (gaps,) = on_ranks(1, score_with_miles, here, engine.tiny, args, samples)
    assert max(gaps.values()) < 1e-3, gaps


@contextmanager
def own_router(args, engines):
    router = miles("router.router").MilesRouter(args)
    for engine in engines:
        router.worker_request_counts[engine.url] = 0
    server = uvicorn.Server(uvicorn.Config(router.app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        args.sglang_router_port = listener.getsockname()[1]
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def test_its_own_router_serves_and_a_wrong_engine_behind_it_stops_the_run(
    qwen3, engine, shared_engine, launch
):
    engines = [engine, *(shared_engine(qwen3, admin_key=None) for _ in range(2))]
    args, data = launch(engine.url, [ROLLOUT], use_miles_router=True)
    with own_router(args, engines):
        assert through_miles(args, data, 0).metrics["sync/agreeing_engines"] == 3
        engines[2].push_stock(parameters(perturb(qwen3.load())), selector="target")
        with pytest.raises(HealthError, match=f"{engines[2].url} must not serve"):
            through_miles(args, data, 1)
