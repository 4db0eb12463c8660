"""One sync of a fleet: check everything, send what is lacking, verify.

Engines take each step concurrently. One that fails drops out, and the others go on.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from statistics import mode

from sglang_bridge.errors import EngineError, MissingPluginError, NoAnswerError
from sglang_bridge.protocol import Role
from sglang_bridge.weights.tensors import Tensors
from weight_sync.distributed import reading
from weight_sync.report import EngineReport, TransportName, Verdict
from weight_sync.sources.base import Source, buckets
from weight_sync.sources.hf_names import conform
from weight_sync.transports.cuda_ipc import GpuBuffer
from weight_sync.transports.file import Staging
from weight_sync.updaters.base import Engine, Means, Push
from weight_sync.updaters.plugin import PluginPush
from weight_sync.updaters.stock import StockEngine, StockPush
from weight_sync.verify import Expectation, Opaque, dissent

# The whole fleet waits for the greetings, so an engine that is gone must not hold it up for long.
GREETING_S = 60.0
_GREETING_WHEN_FAILING_S = 5.0
_STRAGGLER_S = 15.0


@dataclass(frozen=True)
class Terms:
    sources: Mapping[Role, Source]
    version: str | None
    transport: TransportName | None
    bucket_bytes: int


class Transaction:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._pushes: list[Push] = []
        self._expected: dict[Role, Expectation] = {}
        self.reports: dict[str, EngineReport] = {}

    def _fail(self, engine: Engine, error: EngineError) -> None:
        url = engine.client.url
        self.reports[url] = EngineReport(url, Verdict.FAILED, str(error))
        engine.silent = isinstance(error, NoAnswerError)
        engine.disconnect()

    async def _open(self, engine: Engine) -> Push | None:
        patience = _GREETING_WHEN_FAILING_S if engine.silent else GREETING_S
        hurried = engine.client.hurried(patience)
        engine.silent = False
        try:
            try:
                return await PluginPush.open(engine, await hurried.handshake(), self._terms.sources)
            except MissingPluginError:
                return StockPush(engine, await StockEngine.inspect(hurried), self._terms.sources)
        except EngineError as error:
            self._fail(engine, error)
            return None

    async def _each(
        self, pushes: Iterable[Push], step: Callable[[Push], Awaitable[object]]
    ) -> None:
        async def attempt(push: Push) -> None:
            try:
                await step(push)
            except EngineError as error:
                self._pushes.remove(push)
                self._fail(push.engine, error)
                if not isinstance(error, NoAnswerError):
                    with suppress(EngineError):
                        await push.back_out()

        attempts = [attempt(push) for push in pushes if push in self._pushes]
        for outcome in await asyncio.gather(*attempts, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def _read(self, role: Role, means: Means, *, check: bool, to: Sequence[Push]) -> None:
        await self._each(to, methodcaller("connect", means))
        if not self._pushes or not (check or set(to) & set(self._pushes)):
            return
        served, expected = mode(push.served for push in self._pushes), self._expected[role]
        with reading(self._terms.sources[role], served) as tensors:
            named = conform(tensors, served) if role == "target" else tensors
            for bucket in buckets(named, self._terms.bucket_bytes):
                if check:
                    peak_of = expected.add(bucket)
                    await self._each(self._pushes, methodcaller("check", role, bucket, peak_of))
                await self._send(to, role, bucket)
                means.gpu_buffer.release()
                if not self._pushes:
                    return
        if check:
            await self._each(self._pushes, methodcaller("check_complete", role, expected.names))

    async def _send(self, pushes: Sequence[Push], role: Role, bucket: Tensors) -> None:
        """Engines that have the bucket stand paused, so they wait only so long for the rest."""
        clock = asyncio.get_running_loop().time
        timers: list[asyncio.Timeout] = []
        started = clock()

        async def send(push: Push) -> None:
            try:
                async with asyncio.timeout(None) as timer:
                    timers.append(timer)
                    try:
                        await push.send(role, bucket)
                    finally:
                        timers.remove(timer)
            except TimeoutError:
                raise NoAnswerError(
                    f"{push.client.url} fell far behind the other engines."
                ) from None
            for timer in timers if push.is_paused else ():
                if timer.when() is None:
                    timer.reschedule(clock() + _STRAGGLER_S + 4 * (clock() - started))

        await self._each(pushes, send)

    async def _release(self, push: Push, fleet: Sequence[Opaque] = ()) -> None:
        own = push.opaque_target()
        self.reports[push.client.url] = await push.release(dissent(own, fleet) if own else None)
        self._pushes.remove(push)

    async def _commit(self, push: Push) -> None:
        await push.commit(self._expected, self._terms.version)
        if not push.opaque_target():  # then it need not wait for its peers
            await self._release(push)

    async def _push(self, means: Means) -> None:
        sources = self._terms.sources
        for role in sources:
            self._expected[role] = Expectation(role, (p.layouts[role] for p in self._pushes))
        # A first pass finds bad input, and computes the digests, before any engine is paused.
        for role, source in sources.items():
            if source.repeatable:
                await self._read(role, means, check=True, to=())
        for role, source in sources.items():
            once = not source.repeatable
            lacking = [push for push in self._pushes if once or push.lacks(self._expected[role])]
            await self._read(role, means, check=once, to=lacking)
        await self._each(self._pushes, self._commit)
        fleet = [own for push in self._pushes if (own := push.opaque_target())]
        await self._each(self._pushes, partial(self._release, fleet=fleet))

    async def run(self, engines: Sequence[Engine]) -> None:
        opened = await asyncio.gather(*map(self._open, engines))
        self._pushes = [push for push in opened if push]
        device = next(iter(self._terms.sources.values())).device
        with closing(Staging(p.staging_dir for p in self._pushes if p.staging_dir)) as staging:
            try:
                await self._push(Means(device, self._terms.transport, staging, GpuBuffer(device)))
            except Exception:  # the source is at fault
                await self._each(self._pushes, self._abandon)
                raise
            except BaseException:
                for push in self._pushes:
                    self._fail(push.engine, EngineError("The sync was interrupted. Sync again."))
                raise

    async def _abandon(self, push: Push) -> None:
        if not await push.back_out():
            url = push.client.url
            problem = (
                f"{url} holds part of a push that failed, and stays paused until one succeeds."
            )
            self.reports[url] = EngineReport(url, Verdict.WRONG, problem)
