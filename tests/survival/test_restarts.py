"""Engines that a session launches through Ray, as freshly imported processes."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import ray
import wandb

from sglang_bridge import liveness
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.launch.ray_engines import RayEngines
from specroll import Session, load_config
from tests.support import task
from tests.support.episodes import PROMPTS
from tests.support.runs import read_lines, write_config
from tests.support.tiny import perturb


def server_at(url, leftovers):
    port = str(urlsplit(url).port)
    alike = [process for process in leftovers.engine_processes() if port in process.cmdline()]
    (server,) = (process for process in alike if process.parent() not in alike)  # and not a fork
    return server


@contextmanager
def launched(tiny, folder, *overrides, reward=task.reward):
    config = load_config(write_config(folder, tiny), [f"draft.path={tiny.draft}", *overrides])
    policy = perturb(tiny.load(), 1e-3)  # so an engine that has just started holds another
    with Session(config, policy=policy, tools=[task.add], reward=reward, out=folder / "run") as own:
        yield own, policy
    wandb.teardown()  # its service outlives a run, and would count as left over if this started it


def iterate(session, policy, then=lambda: None):
    batch = session.rollout(PROMPTS)
    with session.capture(batch):
        policy(**batch.split(12)[0].inputs)
    assert (len(batch.trajectories), batch.failed) == (12, [])
    then()
    row = session.sync()
    assert row["train/logprob_gap"] < 1e-4
    return row


def repairs(session):
    return [(e["name"], e["repaired"]) for e in read_lines(session.out / "events.jsonl")]


@pytest.mark.essential
@pytest.mark.own_engine
def test_the_only_engine_is_killed_in_mid_rollout_and_the_iteration_completes(
    qwen3, tmp_path, leftovers
):
    doomed = []

    def reward(episode):
        while doomed:
            doomed.pop().kill()
        return task.reward(episode)

    with launched(qwen3, tmp_path, "rollout.episodes_per_engine=1", reward=reward) as (own, policy):
        doomed.append(server_at(url := own.engines[0], leftovers))
        row = iterate(own, policy)
        assert (row["sync/verified_engines"], row["health/repairs"], own.engines) == (1, 1, (url,))
    assert repairs(own) == [("engine-restarted", True)]
    assert len(read_lines(own.out / "trajectories" / "000000.jsonl")) == 12
    assert not leftovers.remaining()


@pytest.fixture
def cluster(leftovers):
    """Two nodes on loopback, in a process of their own. Yields the address."""
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    environment = {k: v for k, v in os.environ.items() if k != "SPECROLL_ADMIN_KEY"} | variables
    with subprocess.Popen(
        [sys.executable, "-m", "tests.support.cluster"],
        cwd=Path(__file__).parents[2],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as nodes:
        yield nodes.stdout.readline().strip()


@pytest.mark.own_engine
def test_the_same_config_runs_on_a_cluster_and_outlives_an_actor(
    qwen3, tmp_path, cluster, leftovers, monkeypatch
):
    monkeypatch.delenv("SPECROLL_ADMIN_KEY")
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
    settings = (f"engine.ray_address={cluster}", "engine.count=2", "engine.listen=node")
    with launched(qwen3, tmp_path, *settings, "rollout.workers=1") as (session, policy):
        (group,) = ray.util.placement_group_table().values()
        assert set(group["bundles_to_node_id"].values()) == {n["NodeID"] for n in ray.nodes()}
        assert len(ray.nodes()) == 2
        for url in session.engines:
            with pytest.raises(EngineError, match="answered 401"):
                asyncio.run(EngineClient(url).pause())
        assert iterate(session, policy)["sync/verified_engines"] == 2

        engines = leftovers.engine_processes()
        server_at(session.engines[1], leftovers).parent().kill()
        assert iterate(session, policy)["sync/verified_engines"] == 2
        engines |= leftovers.engine_processes()
    assert repairs(session) == [("engine-restarted", True)]
    assert not ray.is_initialized()
    assert "raylet" in {process.name() for process in leftovers.processes()}
    assert len(engines) >= 9  # three for each start
    assert not engines & leftovers.processes()


@pytest.mark.own_engine
def test_a_stopped_engine_is_restarted_though_its_first_start_fails(
    qwen3, tmp_path, leftovers, monkeypatch
):
    monkeypatch.setattr(liveness, "POLL_S", 0.5)
    doomed, start, starts = [], RayEngines._start, []

    def reward(episode):
        while doomed:
            doomed.pop().suspend()
        return task.reward(episode)

    def start_at_the_second_try(fleet, slots):
        starts.append(time.monotonic())
        if len(starts) == 1:
            raise EngineError("As planned.")
        start(fleet, slots)

    with launched(qwen3, tmp_path, "rollout.episodes_per_engine=1", reward=reward) as (own, policy):
        monkeypatch.setattr(RayEngines, "_start", start_at_the_second_try)
        doomed += server_at(own.engines[0], leftovers).children()
        assert iterate(own, policy)["health/repairs"] == 1
    (event,) = read_lines(own.out / "events.jsonl")
    assert ("a signal has stopped" in event["evidence"], starts[1] - starts[0] >= 5) == (True, True)
    assert not leftovers.remaining()


@pytest.mark.own_engine
def test_an_actor_that_ray_kills_for_memory_is_named_so(qwen3, tmp_path, leftovers, monkeypatch):
    memory, spare = psutil.virtual_memory(), 4 * 2**30
    if memory.available < 3 * spare:
        pytest.skip("needs 12 GB of free memory")
    threshold = (memory.total - memory.available + spare) / memory.total
    monkeypatch.setenv("RAY_memory_usage_threshold", str(threshold))
    with launched(qwen3, tmp_path) as (session, policy):
        actor = server_at(session.engines[0], leftovers).parent()
        hog = b"x" * (spare + 2**30)
        actor.wait(60)
        del hog
        assert iterate(session, policy)["health/repairs"] == 1
    (event,) = read_lines(session.out / "events.jsonl")
    assert "the host ran short of memory" in event["evidence"]
