"""Times specroll's part of a slime iteration, against stub engines with a real model's layout.

The rollout manager's and the trainers' code is the real one, and so is Ray. The engines' own time
to digest is left out, and so is any draft, whose fixed cost would hide what grows with the model.
"""

import asyncio
import json
import multiprocessing
import os
import pickle
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from statistics import median

from aiohttp import web

from sglang_bridge import protocol
from sglang_bridge.protocol import Digests, Handshake, Layout, Layouts, Shard, WeightDigests
from specroll.slime import shared_store
from specroll.slime.engines import SlimeEngines
from specroll.slime.mtp_check import MtpCheck
from specroll.slime.shared_store import TargetStatus, TrainerReport
from specroll.slime.target_check import TargetCheck

ITERATIONS = 9


@dataclass(frozen=True)
class Deployment:
    name: str
    hidden: int
    layers: int
    experts: int
    """1 for a dense model."""
    intermediate: int
    tensor_parallel: int
    engines: int
    trainer_ranks: int

    def layout(self):
        """Every expert is split over all of an engine's ranks, which gives the most shards."""
        parts = [f"self_attn.{kind}_proj" for kind in "qkvo"]
        parts += [f"{kind}_norm" for kind in ("input", "post", "q", "k")]
        kinds = ("gate", "up", "down")
        parts += [f"mlp.experts.{n}.{kind}_proj" for n in range(self.experts) for kind in kinds]
        shape, rows = (self.intermediate, self.hidden), self.intermediate // self.tensor_parallel
        fields = {"full_shape": shape, "dtype": "bfloat16", "dim": 0}
        shards = [
            Shard(name=f"model.layers.{layer}.{part}.weight", start=at, stop=at + rows, **fields)
            for at in range(0, self.intermediate, rows)
            for layer in range(self.layers)
            for part in parts
        ]
        return Layout(id=self.name, shards=shards)


def _reply(message):
    return json.dumps({"success": True, "message": message.model_dump_json()}).encode()


def _serve(deployment, listeners, ready):
    """The first listener is the router. Each `/workers` request starts another iteration."""
    layout, iteration = deployment.layout(), 0
    urls = [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    rank = protocol.Rank(hardware="stub", gpu=None, visible_gpus=[])
    handshake = Handshake.model_construct(
        **dict.fromkeys(["staging_dir", "group", "draft", "decode_stats"]),
        **{key: [] for key in ("live_hooks", "failed_hooks", "accept_histogram", "released")},
        version=protocol.VERSION,
        sglang_version=version("sglang"),
        instance=deployment.name,
        served=protocol.TargetModelInfo(architecture="stub", vocab_size=151_936, tied=False),
        ranks=[rank] * deployment.tensor_parallel,
        reaches_all_ranks=True,
        idle_steps=0,
        simulates_acceptance=False,
    )
    replies = {
        ("handshake", False): _reply(handshake),
        ("layouts", False): _reply(Layouts(roles={"target": layout}, ids={"target": layout.id})),
        ("layouts", True): _reply(Layouts(roles={}, ids={"target": layout.id})),
    }
    for parity in (0, 1):
        digests = Digests(shards=[os.urandom(8).hex() for _ in layout.shards], opaque={})
        state = {"summaries": {"target": str(parity)}, "unverified": [], "in_mid_push": False}
        replies[parity, False] = _reply(WeightDigests(roles={"target": digests}, **state))
        replies[parity, True] = _reply(WeightDigests(roles={}, **state))

    async def workers(request):
        nonlocal iteration
        iteration += 1
        return web.json_response({"workers": [{"url": url} for url in urls[1:]]})

    async def answer(request):
        query = json.loads((await request.json())["action"].removeprefix(protocol.QUERY_PREFIX))
        key = iteration % 2 if query["ask"] == "digests" else query["ask"]
        body = replies[key, query.get("brief", False)]
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.add_routes([web.get("/workers", workers), web.post("/weights_checker", answer)])
    web.run_app(app, sock=listeners, print=lambda _: ready.send(len(layout.shards)))


@contextmanager
def _stub_engines(deployment):
    context = multiprocessing.get_context("spawn")
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(1 + deployment.engines)]
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(deployment, listeners, theirs))
    process.start()
    theirs.close()
    try:
        yield f"http://127.0.0.1:{listeners[0].getsockname()[1]}", ours.recv()
    finally:
        process.kill()
        process.join()
        for listener in listeners:
            listener.close()


def _iterate(deployment, engines, targets, rollout_id):
    targets.observe_trainer(shared_store.REPORTS.take_all())
    shared_store.TARGET_STATUS.put(TargetStatus(True, 0))
    reports = asyncio.run(engines.reconcile(rollout_id, None))
    assert [report.verdict for report in reports] == ["verified"] * deployment.engines
    shared_store.publish_fleet(engines.fleet, engines.layouts)
    asyncio.run(engines.counts())
    # The other ranks get this by broadcast. Here they take turns, which can only be slower.
    sent = pickle.dumps(shared_store.briefing(rollout_id))
    for _ in range(1, deployment.trainer_ranks):
        pickle.loads(sent)
    shared_store.REPORTS.add(TrainerReport(rollout_id))


def seconds_per_iteration(deployment):
    """Needs Ray and a process group. Prints the first iteration's time, and returns the median."""
    with _stub_engines(deployment) as (router, shards):
        targets, times = TargetCheck(has_trainer=True), []
        engines = SlimeEngines(router, targets, MtpCheck(trainer_has_layers=False))
        for rollout_id in range(1 + ITERATIONS):
            started = time.perf_counter()
            _iterate(deployment, engines, targets, rollout_id)
            times.append(time.perf_counter() - started)
    print(
        f"{deployment.name}, {shards:,} shards, {deployment.engines} engines, "
        f"{deployment.trainer_ranks} trainer ranks: {1000 * median(times[1:]):.0f} ms an "
        f"iteration, after {times[0]:.1f} s for the first"
    )
    return median(times[1:])
