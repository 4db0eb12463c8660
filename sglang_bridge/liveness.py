"""Tells an engine that has stopped from one that is only slow, while requests wait for it.

A long generation, a kernel's compilation and a pause all keep the scheduler silent for minutes. So
the question goes to the HTTP server, which answers at once and can see the scheduler's process.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp
from pydantic import ValidationError

from sglang_bridge.errors import EngineStoppedError
from sglang_bridge.protocol import LIVENESS_ROUTE, Liveness

POLL_S, ANSWER_DEADLINE_S = 5.0, 10.0
_POLLS = 3
"""How many polls in a row must find an engine stopped. One may meet a profiler or a backlog."""

_log = logging.getLogger(__name__)


async def liveness(url: str) -> Liveness:
    """Asks an engine's HTTP server. Without the plugin, any answer is all that can be known."""
    timeout = aiohttp.ClientTimeout(total=ANSWER_DEADLINE_S)
    try:
        address = f"{url.rstrip('/')}/{LIVENESS_ROUTE}"
        async with aiohttp.request("GET", address, timeout=timeout) as response:
            if response.status == HTTPStatus.OK:
                with suppress(ValidationError):
                    return Liveness.model_validate_json(await response.read())
    except (TimeoutError, aiohttp.ClientError):
        return Liveness(stopped="its HTTP server does not answer")
    return Liveness()


@dataclass
class _Watch:
    """Polls one engine for all the requests that wait for it on one event loop."""

    url: str
    waiting: set[asyncio.Timeout] = field(default_factory=set)
    bad_polls: int = 0
    reason: str = ""
    _next: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def schedule(self) -> None:
        def start() -> None:
            self._next = asyncio.create_task(self._poll())

        self._next = asyncio.get_running_loop().call_later(POLL_S, start)

    def cancel(self) -> None:
        if self._next:
            self._next.cancel()

    async def _poll(self) -> None:
        stopped = (await liveness(self.url)).stopped
        self.bad_polls = self.bad_polls + 1 if stopped else 0
        if stopped and self.bad_polls >= _POLLS:
            self.reason = f"{self.url} has stopped without exiting: {stopped}."
            _log.warning("%s", self.reason)
            for timer in self.waiting:
                if not timer.expired():
                    timer.reschedule(0)
        self.schedule()


_watches: dict[tuple[asyncio.AbstractEventLoop, str], _Watch] = {}


@asynccontextmanager
async def watching(url: str) -> AsyncIterator[None]:
    """Ends the block with `EngineStoppedError` within a minute of the engine's stopping."""
    if (key := (asyncio.get_running_loop(), url)) not in _watches:
        _watches[key] = _Watch(url)
        _watches[key].schedule()
    watch, timer = _watches[key], asyncio.timeout(None)
    try:
        async with timer:
            watch.waiting.add(timer)
            yield
        watch.bad_polls = 0
    except TimeoutError:
        if timer.expired():
            raise EngineStoppedError(watch.reason) from None
        raise
    finally:
        watch.waiting.discard(timer)
        if not watch.waiting:
            _watches.pop(key).cancel()
