"""A slime user's own functions. Each notes its calls in the folder that the test names."""

import json
import os
import time
from pathlib import Path

import psutil
import requests


def record(name, **details):
    with Path(os.environ["CALLS"]).open("a") as calls:
        print(json.dumps({"name": name, **details}), file=calls)


def _stock(args, rollout_id, data_source, evaluation):
    from slime.rollout.sglang_rollout import generate_rollout

    return generate_rollout(args, rollout_id, data_source, evaluation=evaluation)


async def reward(args, sample):
    episode = sample.metadata.get("specroll", {})
    record(
        "reward",
        response=sample.response,
        tokens=len(sample.tokens),
        routed=None
        if sample.rollout_routed_experts is None
        else len(sample.rollout_routed_experts),
        calls=[call["valid"] for call in episode.get("tool_calls", ())],
    )
    return sum(sample.tokens) % 7 / 7


def rollout(args, rollout_id, data_source, evaluation=False):
    record("rollout", own_key=args.own_key)
    return _stock(args, rollout_id, data_source, evaluation)


def evaluate(args, rollout_id, data_source, evaluation=False):
    body = {"input_ids": [1], "sampling_params": {"max_new_tokens": 4}}
    router = f"http://{args.sglang_router_ip}:{args.sglang_router_port}"
    record("evaluate", status=requests.post(f"{router}/generate", json=body).status_code)
    return {"mine": {"rewards": [1.0]}}


async def generate(args, sample, sampling_params):
    import specroll.slime

    record("generate")
    return await specroll.slime.generate(args, sample, sampling_params)


def init(args):
    record("init")


def before_train_step(args, rollout_id, step_id, model, optimizer, scheduler):
    record("before_train_step")


def make_an_engine_lossy(args, rollout_id, data_source, evaluation=False):
    output = _stock(args, rollout_id, data_source, evaluation)
    if rollout_id == 0:
        router = f"http://{args.sglang_router_ip}:{args.sglang_router_port}"
        url = requests.get(f"{router}/workers").json()["workers"][0]["url"]
        lossy = {"server_args": {"speculative_accept_threshold_acc": 0.5}}
        requests.post(f"{url}/set_internal_state", json=lossy).raise_for_status()
    return output


def kill_an_engine(args, rollout_id, data_source, evaluation=False):
    """Kills an engine of this run in iteration 1, and waits until slime has noticed."""

    def engines():
        router = f"http://{args.sglang_router_ip}:{args.sglang_router_port}"
        return [worker["url"] for worker in requests.get(f"{router}/workers").json()["workers"]]

    if rollout_id == 1:
        url = engines()[0]
        port = int(url.rpartition(":")[2])
        run = psutil.Process().parent().children(recursive=True)  # all under Ray's raylet
        listens = lambda c: c.status == psutil.CONN_LISTEN and c.laddr.port == port  # noqa: E731
        server = next(process for process in run if any(map(listens, process.net_connections())))
        for process in [*server.children(recursive=True), server]:
            process.kill()
        while url in engines():
            time.sleep(0.5)
    return _stock(args, rollout_id, data_source, evaluation)
