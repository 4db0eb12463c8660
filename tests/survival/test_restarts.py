"""Engines that a session launches through Ray, as freshly imported processes."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import ray
import wandb

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from specroll import Session, load_config
from tests.support import task
from tests.support.episodes import PROMPTS
from tests.support.runs import read_lines, write_config
from tests.support.tiny import perturb


def server_at(url, leftovers):
    port = str(urlsplit(url).port)
    (server,) = (p for p in leftovers.engine_processes() if port in p.cmdline())
    return server


@contextmanager
def launched(tiny, folder, *overrides, reward=task.reward):
    config = load_config(write_config(folder, tiny), [f"draft.path={tiny.draft}", *overrides])
    policy = perturb(tiny.load(), 1e-3)  # so an engine that has just started holds another
    with Session(config, policy=policy, tools=[task.add], reward=reward, out=folder / "run") as own:
        yield own, policy
    wandb.teardown()  # its service outlives a run, and would count as left over if this started it


def iterate(session, policy):
    batch = session.rollout(PROMPTS)
    with session.capture(batch):
        policy(**batch.split(12)[0].inputs)
    assert (len(batch.trajectories), batch.failed) == (12, [])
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
