"""A session on a Ray cluster of two hosts, whose cable is cut in a rollout and in a sync."""

import os
import secrets
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import pytest
from ray._private import services

from sglang_bridge.client import EngineClient
from tests.support import task
from tests.support.hosts import two_hosts
from tests.support.leftovers import eventually
from tests.support.runs import read_lines
from tests.support.tiny import perturb
from tests.survival.test_restarts import iterate, launched

# As `ray start`, without asking cloud metadata services or a route to the internet about the host.
RAY = """
from ray._private import node, services
from ray.scripts.scripts import main
node.Node.start_api_server = lambda *args, **kwargs: None
services.node_ip_address_from_perspective = lambda address=None: "{}"
main()
"""
BRIEF_CUT_S = 6


def start_node(host, enter, log, *flags):
    small = ["--num-cpus=1", f"--object-store-memory={100 * 2**20}", "--disable-usage-stats"]
    command = [sys.executable, "-uc", RAY.format(host.address), "start", "--block"]
    with log.open("w") as output:
        node = subprocess.Popen(
            [*command, *small, *flags], preexec_fn=enter, stdout=output, stderr=output
        )
    eventually(lambda: node.poll() or "Ray runtime started" in log.read_text(), 120)
    assert node.poll() is None, log.read_text()
    return node


@pytest.fixture
def cluster(leftovers, tmp_path, monkeypatch):
    """The hosts share the model and the run folder, but no memory and no temporary folder."""
    for name in ("GLOO_SOCKET_IFNAME", "SPECROLL_ADMIN_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    with ExitStack() as stack:
        near, far = stack.enter_context(two_hosts())
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        monkeypatch.setenv("TMPDIR", home)
        head = ["--head", "--port=6379", "--include-dashboard=false"]
        apart = partial(far.enter_with_own_disk, "/dev/shm", home)
        for host, enter, flags in (
            (near, near.enter, head),
            (far, apart, [f"--address={near.address}:6379"]),
        ):
            node = stack.enter_context(start_node(host, enter, tmp_path / host.name, *flags))
            stack.callback(node.terminate)
        yield near, far


def reward(far, fuse, episode):
    if far.is_here() and fuse.exists():
        is_brief = fuse.read_text() == "brief"
        fuse.unlink()
        far.set_cable("down")
        if is_brief:
            threading.Timer(BRIEF_CUT_S, far.set_cable, ["up"]).start()
    return {"reward": task.reward(episode), "far": far.is_here()}


def cut_in_the_push(far):
    """The far engine is paused by then, and its weights are on their way."""
    post = EngineClient.post

    async def post_after_the_cut(client, route, *args, **kwargs):
        if route == "update_weights_from_tensor" and far.address in client.url:
            far.set_cable("down")
        return await post(client, route, *args, **kwargs)

    return mock.patch.object(EngineClient, "post", post_after_the_cut)


def train(tiny, folder, near, far, cuts):
    """Runs an iteration for each of `cuts`, and returns its row and the engines on the far host."""
    services.node_ip_address_from_perspective = lambda address=None: near.address
    fuse, found = folder / "fuse", []
    settings = [f"engine.ray_address={near.address}:6379", "engine.listen=node", "engine.count=2"]
    settings += ["rollout.workers=2", "sync.deadline_s=60"]
    with launched(tiny, folder, *settings, reward=partial(reward, far, fuse)) as (session, policy):
        for length, _, phase in (cut.partition(" in ") for cut in cuts):
            if phase == "rollout":
                fuse.write_text(length)
            with cut_in_the_push(far) if phase == "sync" else nullcontext():
                row = iterate(session, policy, then=lambda: perturb(policy, 1e-3))
            assert not fuse.exists()
            if (length, phase) == ("brief", "sync"):
                far.set_cable("up")
            found.append((row, sum(far.address in url for url in session.engines)))
    return found


@pytest.mark.root
@pytest.mark.own_engine
@pytest.mark.parametrize(
    ("cuts", "verified", "far_engines"),
    [
        (["", "brief in sync", "", "lasting in rollout"], [2, 1, 2, 2], [1, 1, 1, 0]),
        (["", "brief in rollout", "lasting in sync", ""], [2, 2, 1, 2], [1, 1, 1, 0]),
    ],
    ids=["lost-in-a-rollout", "lost-in-a-sync"],
)
def test_a_run_outlives_a_brief_cut_and_then_the_loss_of_a_host(
    qwen3, tmp_path, cluster, leftovers, cuts, verified, far_engines
):
    near, far = cluster
    with ProcessPoolExecutor(1, get_context("spawn"), near.enter) as driver:
        rows, placed = zip(
            *driver.submit(train, qwen3, tmp_path, *cluster, cuts).result(), strict=True
        )

    assert ([row["sync/verified_engines"] for row in rows], list(placed)) == (verified, far_engines)
    assert 0 < rows[0]["rollout/scores/far"] < 1
    first = read_lines(tmp_path / "run/trajectories/000000.jsonl")
    assert any(far.address in span["engine"] for episode in first for span in episode["spans"])
    assert (rows[-1]["health/open_alarms"], rows[-1]["spec/accept_length"] > 1.5) == (0, True)
    (restart,) = (e for e in read_lines(tmp_path / "run/events.jsonl") if "restart" in e["name"])
    assert (restart["repaired"], "Ray lost the engine's host" in restart["evidence"]) == (
        True,
        True,
    )
    assert eventually(lambda: not leftovers.engine_processes(), 120)
