"""Runs engines on Ray, with one actor each, and restarts those that die."""

import logging
import os
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sglang_bridge.errors import EngineError
from sglang_bridge.launch.process import EngineProcess
from sglang_bridge.launch.spec import EngineSpec

_PLACEMENT_DEADLINE_S = 120.0
_STOP_DEADLINE_S = 90.0
# A dying engine drops its connections a moment before its process is seen to end.
_EXIT_GRACE_S = 2.0
_MAX_FAILED_STARTS, _FIRST_BACKOFF_S = 5, 5.0
# Ray's CPUs only limit scheduling. Engines share the real cores with the trainer.
_NOMINAL_SHARE = 0.001

_log = logging.getLogger(__name__)


class EngineActor:
    """A Ray actor that owns one engine, which ends when the actor does."""

    def __init__(self) -> None:
        self._engine: EngineProcess | None = None

    def launch(
        self, spec: EngineSpec, log: Path, port: int, engines_on_node: int, is_public: bool
    ) -> None:
        """Starts the engine on this node, with its share of the node's cores."""
        address = ray.util.get_node_ip_address()
        for folder in filter(None, (spec.model, spec.draft, log.parent)):
            if not folder.is_dir():
                raise EngineError(
                    f"The Ray node {address} has no {folder}. Put the model and the run folder on "
                    "a filesystem that all nodes share."
                )
        threads = max(1, len(os.sched_getaffinity(0)) // (engines_on_node * spec.tensor_parallel))
        spec = replace(spec, cpu_threads=threads, host=address if is_public else spec.host)
        self._engine = EngineProcess(spec, log, port)

    def wait_until_ready(self) -> str:
        assert self._engine
        return self._engine.wait_until_ready()

    def failure(self, grace_s: float) -> str | None:
        """Returns why the engine no longer runs, after waiting up to `grace_s` for it to exit."""
        assert self._engine
        deadline = time.monotonic() + grace_s
        while self._engine.is_alive and time.monotonic() < deadline:
            time.sleep(0.05)
        try:
            self._engine.check_alive()
        except EngineError as error:
            lines = str(error).splitlines()  # without the end of its log
            own = [line for line in lines if line.startswith("Its error was")]
            return " ".join([lines[0].partition(" The end of")[0], *own])
        if self._engine.stopped:
            time.sleep(_EXIT_GRACE_S)  # a profiler stops a process for a moment
        stopped = self._engine.stopped
        return stopped and f"The engine has stopped: {stopped}."

    def stop(self) -> None:
        if self._engine:
            self._engine.close()


def _cause(error: RayError) -> str:
    """Says why Ray lost an actor. Its own message runs to pages."""
    text = " ".join(str(error).split())
    if isinstance(error, OutOfMemoryError) or "low on memory" in text:
        return (
            "Ray killed the engine's actor, because the host ran short of memory. Free some, or "
            "lower draft.buffer_mb, train.micro_batch or engine.count."
        )
    if "its node has died" in text:
        return "Ray lost the engine's host, which has failed or is cut off. See `ray status`."
    return f"Ray lost the engine's actor: {text:.600}"


def _results(calls: list[Any], timeout_s: float | None = None) -> list[Any]:
    """Waits for Ray calls, and re-raises a remote error as its original type."""
    try:
        return list(ray.get(calls, timeout=timeout_s))
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise EngineError(_cause(error)) from None


@dataclass
class _Slot:
    """One bundle of the placement group, and the engine that currently runs in it."""

    index: int
    actor: Any = None
    url: str = ""
    failed_starts: int = 0
    next_start: float = 0.0
    cause: str = ""
    """Why the engine last ended, or failed to start."""

    def failure(self, grace_s: float) -> str | None:
        if self.actor is None:
            return self.cause
        try:
            cause: str | None = _results([self.actor.failure.remote(grace_s)], _STOP_DEADLINE_S)[0]
        except EngineError as error:
            return str(error)
        return cause


def _stop(slots: Collection[_Slot]) -> None:
    actors = [slot.actor for slot in slots if slot.actor]
    stops = [actor.stop.remote() for actor in actors]
    with suppress(RayError):  # the engine of a dead actor is cleaned up all the same
        ray.wait(stops, num_returns=len(stops), timeout=_STOP_DEADLINE_S)
    for actor in actors:
        ray.kill(actor)
    for slot in slots:
        slot.actor = None


class RayEngines:
    """A fixed number of engines in one Ray placement group.

    With `is_public`, engines listen on their node's address and may be on any node. Otherwise they
    all run on this host.
    """

    def __init__(self, spec: EngineSpec, count: int, log_dir: Path, is_public: bool) -> None:
        self._spec, self._log_dir, self._is_public = spec, log_dir.resolve(), is_public
        self._gpus = spec.tensor_parallel if spec.device == "cuda" else 0
        if count * self._gpus > (free := ray.available_resources().get("GPU", 0)):
            raise EngineError(
                f"The engines need {count * self._gpus} GPUs, but Ray has {free:g} free. "
                "Lower engine.count or engine.tensor_parallel."
            )
        bundle: dict[str, float] = {"GPU": self._gpus} if self._gpus else {"CPU": _NOMINAL_SHARE}
        if not is_public:  # no other host could be reached
            bundle[f"node:{ray.util.get_node_ip_address()}"] = _NOMINAL_SHARE
        self._group = placement_group([bundle] * count, "PACK" if self._gpus else "SPREAD")
        self._slots = [_Slot(index) for index in range(count)]

    @property
    def urls(self) -> list[str]:
        return [slot.url for slot in self._slots]

    def _nodes(self) -> dict[int, str]:
        """Waits for the placement group, and returns the node id of each bundle."""
        try:
            ray.get(self._group.ready(), timeout=_PLACEMENT_DEADLINE_S)
        except GetTimeoutError:
            where = "" if self._is_public else " on this host. To use others, set engine.listen"
            raise EngineError(
                f"Ray cannot place {len(self._slots)} engines{where}. See `ray status`."
            ) from None
        return dict(ray.util.placement_group_table(self._group)["bundles_to_node_id"])

    def _start(self, slots: Collection[_Slot]) -> None:
        nodes, launches = self._nodes(), []
        for slot in slots:
            place = PlacementGroupSchedulingStrategy(self._group, slot.index)
            # Two threads, so that `stop` need not wait for an engine that is still starting.
            options = {"num_cpus": 0, "num_gpus": self._gpus, "max_concurrency": 2}
            actor = ray.remote(EngineActor).options(**options, scheduling_strategy=place)
            slot.actor, seed = actor.remote(), self._spec.seed
            launches.append(
                slot.actor.launch.remote(
                    replace(self._spec, seed=None if seed is None else seed + slot.index),
                    self._log_dir / f"engine-{slot.index}.log",
                    0 if slot.failed_starts else urlsplit(slot.url).port or 0,
                    list(nodes.values()).count(nodes[slot.index]),
                    self._is_public,
                )
            )
        _results(launches)
        urls = _results([slot.actor.wait_until_ready.remote() for slot in slots])
        for slot, url in zip(slots, urls, strict=True):
            slot.url, slot.failed_starts = url, 0

    def start(self) -> None:
        """Starts all engines, and waits until they are ready."""
        self._start(self._slots)

    def _try_start(self, slot: _Slot) -> None:
        try:
            self._start([slot])
        except EngineError as error:
            _stop([slot])
            slot.next_start = time.monotonic() + _FIRST_BACKOFF_S * 2**slot.failed_starts
            slot.failed_starts += 1
            slot.cause = str(error)
            _log.warning("It did not start, in try %d: %s", slot.failed_starts, error)

    def restart_dead(self, suspects: Collection[str] = ()) -> dict[str, str]:
        """Restarts the engines that have died or stopped, and returns why each that is back ended.

        An engine keeps its URL where it can. Those in `suspects` get a moment to finish exiting
        before they count as alive. After a failed start there is a back-off, which is waited out
        only if no other engine runs. Raises `EngineError` once none runs or is left to try.
        """
        causes = {}
        for slot in self._slots:
            if cause := slot.failure(_EXIT_GRACE_S if slot.url in suspects else 0):
                causes[slot.index] = cause
                if slot.actor:
                    _log.warning("The engine at %s is started again. %s", slot.url, cause)
                    _stop([slot])
        while True:
            down = [s for s in self._slots if not s.actor and s.failed_starts < _MAX_FAILED_STARTS]
            for slot in down:
                if slot.next_start <= time.monotonic():
                    self._try_start(slot)
            if any(slot.actor for slot in self._slots):
                return {
                    s.url: causes[s.index] for s in self._slots if s.actor and s.index in causes
                }
            if not down:
                raise EngineError(
                    f"No engine runs, after {_MAX_FAILED_STARTS} tries to start each again. It "
                    f"ended so: {causes[0]} The last try ended so: {self._slots[0].cause}"
                )
            time.sleep(max(0.0, min(slot.next_start for slot in down) - time.monotonic()))

    def close(self) -> None:
        """Stops all engines, and frees their placement group."""
        _stop(self._slots)
        remove_placement_group(self._group)


@contextmanager
def launch_engines(
    spec: EngineSpec, count: int, log_dir: Path, *, is_public: bool = False
) -> Iterator[RayEngines]:
    """Yields `count` ready engines on the current Ray instance. Each gets a different seed."""
    with closing(RayEngines(spec, count, log_dir, is_public)) as fleet:
        fleet.start()
        yield fleet
