"""Runs episodes in Ray actors, for when one process cannot keep up with the engines."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.machinery import PathFinder
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import cloudpickle
from ray.exceptions import ActorUnschedulableError, ObjectLostError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout.agent_loop import AgentLoopConfig
from rollout.data.prompts import Prompt
from rollout.errors import RewardError, RolloutError, TaskError, first_error_alone
from rollout.runner import EpisodeRunner, OnGroup, RolloutRequest, fatal_error
from rollout.trajectory import Trajectory

_RESTARTS_PER_ROLLOUT = 2
_CLEAN_UP_DEADLINE_S = 60.0


class _Worker:
    """The Ray actor, which builds its `EpisodeRunner` on first use."""

    def __init__(self, config: bytes) -> None:
        self._config = config
        self._runner: EpisodeRunner | None = None
        self._running: set[asyncio.Task[Any]] = set()

    async def run_groups(
        self, request: RolloutRequest, prompts: dict[int, Prompt]
    ) -> AsyncIterator[tuple[int, list[Trajectory]]]:
        """Runs `prompts`, and yields each one's index and group as it finishes."""
        self._runner = self._runner or EpisodeRunner(cloudpickle.loads(self._config))
        done: asyncio.Queue[tuple[int, list[Trajectory]] | None] = asyncio.Queue()
        running = asyncio.create_task(
            self._runner.run_groups(request, prompts.items(), lambda *g: done.put_nowait(g))
        )
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        running.add_done_callback(lambda _: done.put_nowait(None))
        try:
            while finished := await done.get():
                yield finished
            with first_error_alone():
                await running
        finally:
            running.cancel()

    async def stop(self) -> None:
        """Cancels all rollouts, and waits until their environments are closed."""
        for running in self._running:
            running.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


def _pickled(config: AgentLoopConfig) -> bytes:
    """Pickles `config`, including the code of tools and rewards that a worker cannot import."""
    functions = (*config.tools, config.reward, config.environment, config.group_reward)
    parts = (
        (f.func, *f.args) if isinstance(f, partial) else [f] for f in (*functions, config.agent)
    )
    for function in filter(callable, chain.from_iterable(parts)):
        module = sys.modules.get(getattr(function, "__module__", ""))
        if module and not PathFinder.find_spec(module.__name__.partition(".")[0]):
            cloudpickle.register_pickle_by_value(module)  # a worker could not import it
    try:
        return bytes(cloudpickle.dumps(config))
    except Exception as error:  # pickling runs the user's code
        raise TaskError(
            f"The task's functions cannot be sent to Ray workers ({error}). Create what they "
            "hold inside them, or set rollout.workers to 0."
        ) from None


def _host_for(worker: int, urls: Sequence[str]) -> NodeAffinitySchedulingStrategy:
    """Takes the hosts in turn. Ray places an actor of no CPUs at random, unless it is pinned.

    If any engine is on loopback, no other host could reach it.
    """
    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    if any(urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1") for url in urls):
        nodes = [ray.get_runtime_context().get_node_id()]
    return NodeAffinitySchedulingStrategy(nodes[worker % len(nodes)], soft=False)


class Workers:
    """A pool of Ray actors that divide a rollout's prompts. Each starts on first use."""

    def __init__(self, config: AgentLoopConfig) -> None:
        self._config, self._settings = _pickled(config), config.settings
        self._actors: list[Any] = [None] * config.settings.workers

    async def _run_shard(
        self, worker: int, request: RolloutRequest, shard: dict[int, Prompt], on_group: OnGroup
    ) -> RewardError | None:
        """Runs `shard` on one actor. If that dies, a new one runs the unfinished groups."""
        fatal = None
        for _ in range(_RESTARTS_PER_ROLLOUT + 1):
            if self._actors[worker] is None:
                host = _host_for(worker, request.urls)
                actor = ray.remote(_Worker).options(num_cpus=0, scheduling_strategy=host)
                self._actors[worker] = actor.remote(self._config)
            used = self._actors[worker]
            stream = used.run_groups.remote(request, shard)
            try:
                async for reference in stream:
                    index, group = await reference
                    del shard[index]
                    fatal = fatal or fatal_error(group, self._settings)
                    on_group(index, group)
                return fatal
            except (RayActorError, ActorUnschedulableError, ObjectLostError):  # it or its host died
                if self._actors[worker] is used:  # or another rollout has replaced it
                    self._actors[worker] = None
            except RayTaskError as error:
                raise error.cause from None
            finally:
                ray.cancel(stream)
        raise RolloutError(
            "A rollout worker died repeatedly, perhaps because a tool crashes it. See Ray's "
            "logs, or set rollout.workers to 0 to see the crash here."
        )

    async def run_groups(
        self, request: RolloutRequest, prompts: Sequence[tuple[int, Prompt]], on_group: OnGroup
    ) -> RewardError | None:
        """Does what `EpisodeRunner.run_groups` does, with the prompts divided among the actors."""
        if not ray.is_initialized():
            raise RolloutError("rollout.workers needs Ray. Call `ray.init` first, or set it to 0.")
        count = min(len(self._actors), len(prompts))
        # A worker's share is the same in every rollout, so that those which overlap draw on one.
        share = max(1, request.episodes_per_engine // len(self._actors))
        request = replace(request, episodes_per_engine=share)
        shards = []
        async with asyncio.TaskGroup() as tasks:
            for worker in range(count):
                shard = dict(prompts[worker::count])
                shards.append(tasks.create_task(self._run_shard(worker, request, shard, on_group)))
        return next((task.result() for task in shards if task.result()), None)

    def close(self) -> None:
        """Lets the actors close their environments, and kills them. A rollout starts new ones."""
        actors = list(filter(None, self._actors))
        if actors and ray.is_initialized():
            stops = [actor.stop.remote() for actor in actors]
            ray.wait(stops, num_returns=len(stops), timeout=_CLEAN_UP_DEADLINE_S)
            for actor in actors:
                ray.kill(actor)
        self._actors = [None] * len(self._actors)
