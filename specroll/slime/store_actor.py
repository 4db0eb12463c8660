"""Finds or creates the Ray actor behind `shared_store`, of which each run has its own."""

from argparse import Namespace
from functools import cache
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from specroll.errors import HealthError
from specroll.slime import framework
from specroll.slime.memory_store import MemoryStore

NAMESPACE = "specroll"
_DEADLINE_S = 600.0
_LINGER_S = 300.0


Router = tuple[str, int] | None
"""The address of a router that outlives its jobs. Without one, the store is the job's own."""

_router: Router = None


def join(args: Namespace) -> None:
    """Chooses the store of the run that has these flags, for all later calls in this process.

    Where engines outlive a failed job, so must the store. Their router's address is then the one
    thing that every job of the run knows, and that no other run has at the same time.
    """
    global _router
    host = getattr(args, "sglang_router_ip", None)
    is_lasting = framework.outlives_trainer(args) and host
    _router = (str(host).strip("[]"), int(args.sglang_router_port)) if is_lasting else None


def job_id() -> str:
    return str(ray.get_runtime_context().get_job_id())


def _node(router: Router) -> str:
    """Returns the router's node, without which the run is lost anyway, or else this one."""
    hosts = {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}
    own = ray.get_runtime_context().get_node_id()
    return str(hosts.get(router[0], own) if router else own)


def _identity(router: Router) -> dict[str, str]:
    if router:
        host, port = router
        return {"name": f"store-{host}:{port}", "namespace": NAMESPACE, "lifetime": "detached"}
    # Jobs can be given one namespace. Drivers that call the hooks do that in order to share.
    is_in_actor = ray.get_runtime_context().get_actor_id() is not None
    return {"name": f"specroll-store-{job_id()}" if is_in_actor else "specroll-store"}


@cache
def _actor(router: Router) -> Any:
    """Returns the actor, which is created on first use.

    The handle is cached, because a job's store ends when the process that created it drops that.
    """
    if not ray.is_initialized():
        ray.init()
    actor = ray.remote(MemoryStore).options(
        **_identity(router),
        get_if_exists=True,
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(_node(router), soft=False),
        # It would inherit a train actor's memory saver, which needs the CUDA driver.
        runtime_env={"env_vars": {"LD_PRELOAD": ""}},
    )
    return actor.remote(router, _LINGER_S)


def call(method: str, *args: Any) -> Any:
    """Calls a method of the run's `MemoryStore`, or raises `HealthError` if that hangs."""

    def attempt() -> Any:
        return ray.get(getattr(_actor(_router), method).remote(*args), timeout=_DEADLINE_S)

    try:
        try:
            return attempt()
        except RayActorError:  # slime has released the trainer that made it, or it was killed
            _actor.cache_clear()
            return attempt()
    except GetTimeoutError:
        raise HealthError(
            f"specroll's Ray actor, a MemoryStore, did not answer within {_DEADLINE_S:g} s. See "
            "its state and its node with `ray list actors --detail`."
        ) from None
