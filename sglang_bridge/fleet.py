"""Engines placed by Ray, one actor each."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from sglang_bridge.errors import EngineError
from sglang_bridge.launch import EngineProcess
from sglang_bridge.spec import EngineSpec

_STOP_DEADLINE_S = 90.0


class EngineActor:
    """Owns one engine, which ends when the actor does."""

    def launch(self, spec: EngineSpec, log: Path) -> None:
        self._engine = EngineProcess(spec, log)

    def wait_until_ready(self) -> str:
        return self._engine.wait_until_ready()

    def stop(self) -> None:
        self._engine.close()


def _results(calls: list[Any]) -> list[Any]:
    try:
        return list(ray.get(calls))
    except RayTaskError as error:
        raise error.cause from None


@contextmanager
def launch_fleet(spec: EngineSpec, count: int, log_dir: Path) -> Iterator[list[str]]:
    """Yields the URLs of `count` ready engines on the current Ray. Each gets its own seed."""
    cores = len(os.sched_getaffinity(0))
    spec = replace(spec, cpu_threads=max(1, cores // (count * spec.tensor_parallel)))
    gpus = spec.tensor_parallel if spec.device == "cuda" else 0
    if count * gpus > (free := ray.available_resources().get("GPU", 0)):
        raise EngineError(
            f"The engines need {count * gpus} GPUs, but Ray has {free:g} free. "
            "Lower engine.count or engine.tensor_parallel."
        )
    # Two threads, so that `stop` need not wait for an engine that is still starting.
    actor_class = ray.remote(EngineActor).options(num_cpus=0, num_gpus=gpus, max_concurrency=2)
    actors: list[Any] = [actor_class.remote() for _ in range(count)]
    try:
        launches = [
            actor.launch.remote(
                replace(spec, seed=None if spec.seed is None else spec.seed + index),
                log_dir.resolve() / f"engine-{index}.log",
            )
            for index, actor in enumerate(actors)
        ]
        _results(launches)
        yield _results([actor.wait_until_ready.remote() for actor in actors])
    finally:
        stops = [actor.stop.remote() for actor in actors]
        with suppress(RayError):  # the engine of a dead actor is cleaned up all the same
            ray.wait(stops, num_returns=count, timeout=_STOP_DEADLINE_S)
        for actor in actors:
            ray.kill(actor)
