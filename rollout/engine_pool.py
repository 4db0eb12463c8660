"""Balances the episodes of one rollout over its engines, and backs off from those that fail."""

import asyncio
import resource
import time
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import aiohttp

from rollout.settings import RolloutSettings
from sglang_bridge.client import EngineClient
from sglang_bridge.engine_status import ServerInfo, server_info
from sglang_bridge.errors import EngineError, EngineStoppedError
from sglang_bridge.router import engines_behind

_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 8.0
_QUERY_TIMEOUT_S = 60.0
# Under uvicorn's 5 s, so that no request goes out on a connection that is being closed.
_KEEP_ALIVE_S = 2.0


@dataclass(eq=False)
class PooledEngine:
    """An engine's client, with its current load and its recent failures."""

    client: EngineClient
    load: int = 0
    """The number of episodes that hold a lease on the engine."""
    rank_loads: Counter[int] = field(default_factory=Counter)
    """How many of those are on each of its data-parallel ranks."""
    consecutive_failures: int = 0
    """The number of failures since the last success. Requests that fail together count as one."""
    backoff_until: float = 0.0
    fault: Exception | None = None
    """The most recent error."""
    _info: asyncio.Task[ServerInfo] | None = field(default=None, repr=False)
    _has_plugin: bool | None = None

    async def info(self) -> ServerInfo:
        """Returns the engine's server info, which is cached until the next failure."""
        self._info = self._info or asyncio.create_task(
            server_info(self.client.with_timeout(_QUERY_TIMEOUT_S))
        )
        return await asyncio.shield(self._info)

    async def has_plugin(self) -> bool:
        """Returns whether the specroll plugin answers the handshake, cached like `info`."""
        if self._has_plugin is None:
            try:
                await self.client.with_timeout(_QUERY_TIMEOUT_S).handshake()
                self._has_plugin = True
            except EngineError:
                self._has_plugin = False
        return self._has_plugin

    def record_failure(self, fault: Exception, sent_at: float) -> None:
        """Records a failed request, and starts an exponential backoff.

        A request that was sent before the last backoff ended does not count as another failure.
        """
        self.fault = fault
        if sent_at >= self.backoff_until:
            backoff_s = _FIRST_BACKOFF_S * 2 ** min(self.consecutive_failures, 16)
            self.consecutive_failures += 1
            self.backoff_until = time.monotonic() + min(backoff_s, _MAX_BACKOFF_S)
            self._info = self._has_plugin = None  # it may restart with other settings


class EnginePool:
    """The engines of one rollout."""

    def __init__(self, engines: Sequence[PooledEngine], max_failures: int) -> None:
        self.engines = engines
        self._max_failures = max_failures
        self._groups: dict[Hashable, list[EngineLease]] = {}

    def lease(self, group: Hashable, group_size: int) -> "EngineLease":
        """Returns a lease for an episode that comes by itself, and names its group."""
        return EngineLease(self, self._groups.setdefault(group, []), group_size)

    async def choose(
        self, preferred: PooledEngine | None, slack: int, avoid: Collection[PooledEngine]
    ) -> PooledEngine:
        """Returns the engine for an episode, and waits while all candidates are backing off.

        That is the least loaded engine, unless `preferred` has fewer than `slack` episodes more.
        Engines in `avoid` are used only if there are no others. Raises `EngineError` once every
        engine has failed `max_failures` times in a row.
        """
        while True:
            # If one has stopped without exiting, each further try would take as long to fail.
            running = [one for one in self.engines if not isinstance(one.fault, EngineStoppedError)]
            if all(engine.consecutive_failures >= self._max_failures for engine in running):
                raise EngineError(
                    "Every engine keeps failing. Check their logs. "
                    f"The last error: {self.engines[-1].fault}"
                )
            now = time.monotonic()
            candidates = [engine for engine in running if engine not in avoid] or running
            if available := [engine for engine in candidates if engine.backoff_until <= now]:
                # After a fault, an engine is tried with one episode at a time.
                eligible = [one for one in available if not (one.consecutive_failures and one.load)]
                least = min(eligible or available, key=lambda engine: engine.load)
                if preferred and preferred in eligible and preferred.load < least.load + slack:
                    return preferred
                return least
            await asyncio.sleep(min(engine.backoff_until for engine in candidates) - now)


class EngineLease:
    """An episode's assignment to an engine. It moves only if a request to that engine fails."""

    def __init__(self, pool: EnginePool, group: list["EngineLease"], group_size: int) -> None:
        self._pool = pool
        self._group = group
        self._group_size = group_size
        self._engine: PooledEngine | None = None
        self._last: PooledEngine | None = None
        self._rank: int | None = None
        self._failed_on: set[PooledEngine] = set()
        self.info: ServerInfo | None = None
        """The server info of the engine that the episode used last."""

    async def engine(self) -> PooledEngine:
        """Returns the assigned engine, choosing one first if there is none."""
        if self._engine is None:
            # A group's episodes share a prompt, so prefer the engine that has it in its cache.
            preferred = self._group[-1]._last if self._group else None
            chosen = await self._pool.choose(preferred, self._group_size, self._failed_on)
            if self._engine is None:  # or another of an agent's calls has chosen meanwhile
                self._engine, self._last, self._rank = chosen, chosen, None
                chosen.load += 1
                self._group.append(self)
        return self._engine

    async def server_info(self) -> ServerInfo:
        """Returns the info of the engine that the episode used last, or else of its first."""
        while self.info is None:
            engine, sent_at = await self.engine(), time.monotonic()
            try:
                self.info = await engine.info()
            except EngineError as fault:
                engine.record_failure(fault, sent_at)
                self.release(failed=True)
        return self.info

    def dp_rank(self) -> int | None:
        """Returns the episode's data-parallel rank in its engine, or None if that has only one.

        Each rank has its own prefix cache, and SGLang would send each turn to the next in line.
        """
        if self._rank is None and self._engine and self.info and self.info.dp_ranks > 1:
            loads = self._engine.rank_loads
            least = min(range(self.info.dp_ranks), key=loads.__getitem__)
            peers = (one._rank for one in reversed(self._group) if one._last is self._engine)
            peer = next((rank for rank in peers if rank is not None), least)
            self._rank = peer if loads[peer] < loads[least] + self._group_size else least
            loads[self._rank] += 1
        return self._rank

    def release(self, *, failed: bool = False) -> None:
        """Gives up the engine. With `failed`, the lease avoids that engine from now on."""
        if self._engine:
            self._engine.load -= 1
            if self._rank is not None:
                self._engine.rank_loads[self._rank] -= 1
            if failed:
                self._failed_on.add(self._engine)
            self._engine = None


class Connections:
    """One event loop's HTTP session, and the pool of the latest rollout that uses it.

    The episodes of an earlier rollout may go on with their own pool.
    """

    def __init__(
        self, settings: RolloutSettings, admin_key: str | None, api_key: str | None
    ) -> None:
        # Each request in flight holds a socket, and the usual soft limit is 1,024 files.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self._settings, self._admin_key, self._api_key = settings, admin_key, api_key
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
        self.session = aiohttp.ClientSession(connector=connector)
        self._opening = asyncio.Lock()
        self._latest: dict[int, EnginePool] = {}

    def _engine(self, url: str) -> PooledEngine:
        timeout_s = self._settings.request_timeout_s
        return PooledEngine(
            EngineClient(url, self._admin_key, timeout_s, self.session, self._api_key)
        )

    async def pool(self, urls: Sequence[str], rollout: int = 0) -> EnginePool:
        """Returns the pool of a rollout, which is made of `urls` when it is first asked for.

        A router is replaced by its workers, because it would drop the grammar.
        """
        async with self._opening:
            if rollout not in self._latest:
                engines = list(map(self._engine, await engines_behind(urls)))
                # One episode can cause at most `retries + 1` failures. Allow one more, so that a
                # single bad prompt cannot mark the engines as dead.
                self._latest = {rollout: EnginePool(engines, self._settings.retries + 2)}
            return self._latest[rollout]
