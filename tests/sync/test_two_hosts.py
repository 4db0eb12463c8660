import asyncio
from multiprocessing import forkserver

import pytest

from tests.support.hosts import two_hosts
from tests.support.tiny import perturb, with_new_map
from weight_sync import Verdict, WeightSync


@pytest.fixture
def hosts():
    forkserver.ensure_running()  # here, or all later engines would be born on one of these hosts
    with two_hosts() as pair:
        yield pair


@pytest.mark.root
def test_a_trainer_syncs_engines_on_its_own_host_and_on_another(hosts, qwen3, start_engine):
    here, there = hosts
    reachable = ("--host", "0.0.0.0")  # inside a namespace whose only neighbour is the trainer
    placed = [
        (here, here.run(start_engine, qwen3, setup=here.enter)),
        (there, there.run(start_engine, qwen3, setup=there.enter, extra_flags=reachable)),
        (
            there,
            there.run(
                start_engine,
                qwen3,
                setup=there.enter_with_own_disk,
                extra_flags=reachable,
                tensor_parallel=2,
            ),
        ),
    ]
    urls = [
        placed[0][1].url,
        *(f"http://{there.address}:{engine.port}" for _, engine in placed[1:]),
    ]
    weights, policy = WeightSync(urls, bucket_bytes=400_000, deadline_s=10), qwen3.load()
    draft = with_new_map(qwen3.load_draft())

    def sync(version):
        syncing = weights.sync(target=perturb(policy, 0.001), draft=draft, version=version)
        return [(report.verdict, report.transport) for report in here.run(asyncio.run, syncing)]

    # Shared memory, a folder that both hosts mount, and a host with neither.
    healthy = [(Verdict.VERIFIED, transport) for transport in ("file", "file", "gloo")]
    assert sync(1) == healthy
    there.set_cable("down")
    assert sync(2) == [healthy[0], *[(Verdict.FAILED, None)] * 2]
    there.set_cable("up")
    assert sync(3) == healthy
    for host, engine in placed:
        host.run(engine.assert_serves, policy, "3")
        assert host.run(engine.accept_length) > 2
