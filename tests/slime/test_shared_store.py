"""Which store a process gets, on real Ray, and what the two sides make of a silent other."""

import os
import socket
import time
import uuid
from argparse import Namespace
from contextlib import redirect_stderr
from io import StringIO

import psutil
import pytest
import ray

from sglang_bridge.counts import AcceptCounts
from specroll import HealthError
from specroll.slime import shared_store, store_actor
from specroll.slime.mtp_check import MtpCheck
from specroll.slime.settings import SlimeSettings
from specroll.slime.shared_store import TrainerReport
from specroll.slime.target_check import TargetCheck
from specroll.slime.train_hooks import TrainHooks
from specroll.slime.trainer_link import TrainerLink
from tests.slime.launch import join_ray
from tests.support.trainers import on_ranks


def in_actor(function):
    return ray.get(store_actor._actor(store_actor._router).__ray_call__.remote(function))


@pytest.fixture
def router(cluster, monkeypatch):
    """A port that stands for a router, whose run this process has joined."""
    monkeypatch.setattr(store_actor, "_router", None)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        args = Namespace(sglang_router_ip="127.0.0.1", sglang_router_port=port)
        args.rollout_session_id = None
        store_actor.join(args)
        yield server, args
    ray.kill(store_actor._actor(store_actor._router))


def leave_a_report(address, args):
    join_ray(address, uuid.uuid4().hex)
    store_actor.join(args)
    shared_store.REPORTS.add(TrainerReport(7))


def test_a_store_outlives_its_job_and_belongs_to_one_run(cluster, router):
    _, args = router
    on_ranks(1, leave_a_report, cluster[0], args)
    with socket.create_server(("127.0.0.1", 0)) as other:
        store_actor.join(Namespace(**vars(args) | {"sglang_router_port": other.getsockname()[1]}))
        assert shared_store.REPORTS.take_all() == []
        ray.kill(store_actor._actor(store_actor._router))
    store_actor.join(args)
    assert shared_store.REPORTS.take_all() == [TrainerReport(7)]


def test_a_store_ends_some_time_after_its_router(router, monkeypatch):
    monkeypatch.setattr(store_actor, "_LINGER_S", 0.2)
    process = psutil.Process(in_actor(lambda store: os.getpid()))
    for _ in range(15):  # more checks than may fail
        router[0].accept()[0].close()
    assert process.is_running()
    router[0].close()
    process.wait(60)


def test_the_store_drops_its_creators_preloaded_library(cluster):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": {"LD_PRELOAD": "libm.so.6"}})
    class Trainer:
        def store(self):
            from specroll.slime import store_actor

            handle = store_actor._actor(None)
            preloaded = handle.__ray_call__.remote(lambda store: os.environ["LD_PRELOAD"])
            return os.environ["LD_PRELOAD"], ray.get(preloaded), ray.util.list_named_actors()

    trainer = Trainer.remote()
    own, inherited, names = ray.get(trainer.store.remote())
    assert (own, inherited) == ("libm.so.6", "")
    assert f"specroll-store-{store_actor.job_id()}" in names  # jobs may share a namespace


def test_a_store_that_hangs_is_named(router, monkeypatch):
    monkeypatch.setattr(store_actor, "_DEADLINE_S", 0.2)
    store_actor._actor(store_actor._router).__ray_call__.remote(lambda store: time.sleep(60))
    with pytest.raises(HealthError, match="MemoryStore, did not answer"):
        shared_store.FLEET.get()


def new_link(**flags):
    checks = TargetCheck(has_trainer=True), MtpCheck(trainer_has_layers=False)
    return TrainerLink(Namespace(**flags), *checks)


@pytest.mark.parametrize(("critic_steps", "first_alarm"), [(0, 14), (13, 17)])
def test_a_silent_trainer_raises_an_alarm_until_it_reports(router, critic_steps, first_alarm):
    link = new_link(num_critic_only_steps=critic_steps)
    alarms = {step: [alarm.name for alarm in link.exchange(step, 10)] for step in range(10, 19)}
    assert alarms == {k: ["trainer-silent"] * (k >= first_alarm) for k in range(10, 19)}
    shared_store.REPORTS.add(TrainerReport(18))
    assert link.exchange(19, 10) == []


@pytest.mark.parametrize(("histogram", "alarms"), [([40, 10, 50], 0), ([95, 5], 1), ([9, 0], 0)])
def test_under_adaptive_steps_a_draft_far_below_its_prediction_is_named(router, histogram, alarms):
    link = new_link()
    link.observe_traffic(0, AcceptCounts.binned(histogram))
    shared_store.REPORTS.add(TrainerReport(1, expected_first=AcceptCounts(100, 70)))
    assert [alarm.name for alarm in link.exchange(2, 0)] == ["draft-not-running"] * alarms


def train_with_no_word_from_the_rollout_hook(cluster):
    join_ray(*cluster)
    with redirect_stderr(StringIO()) as said:
        TrainHooks(Namespace(), SlimeSettings(), [], None, None).begin_iteration(3)
    return said.getvalue()


def test_a_trainer_that_can_do_nothing_says_so(cluster):
    (said,) = on_ranks(1, train_with_no_word_from_the_rollout_hook, cluster)
    assert "Iteration 3 trains no draft and verifies no target: the rollout hook" in said
