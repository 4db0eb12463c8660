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
from weight_sync.updaters.base import EngineState, TransferContext, Updater
from weight_sync.updaters.plugin import PluginUpdater
from weight_sync.updaters.stock import StockEngine, StockUpdater
from weight_sync.verify import Expectation, OpaqueDigests, find_mismatch

# The whole fleet waits for the greetings, so an engine that is gone must not hold it up for long.
HANDSHAKE_TIMEOUT_S = 60.0
_HANDSHAKE_TIMEOUT_WHEN_FAILING_S = 5.0
_STRAGGLER_S = 15.0


@dataclass(frozen=True)
class SyncRequest:
    sources: Mapping[Role, Source]
    version: str | None
    transport: TransportName | None
    bucket_bytes: int


class Transaction:
    def __init__(self, request: SyncRequest) -> None:
        self._request = request
        self._updaters: list[Updater] = []
        self._expected: dict[Role, Expectation] = {}
        self.reports: dict[str, EngineReport] = {}

    def _fail(self, engine: EngineState, error: EngineError) -> None:
        url = engine.client.url
        self.reports[url] = EngineReport(url, Verdict.FAILED, str(error))
        engine.silent = isinstance(error, NoAnswerError)
        engine.disconnect()

    async def _open(self, engine: EngineState) -> Updater | None:
        timeout_s = _HANDSHAKE_TIMEOUT_WHEN_FAILING_S if engine.silent else HANDSHAKE_TIMEOUT_S
        client = engine.client.with_timeout(timeout_s)
        engine.silent = False
        try:
            try:
                return await PluginUpdater.open(
                    engine, await client.handshake(), self._request.sources
                )
            except MissingPluginError:
                return StockUpdater(
                    engine, await StockEngine.inspect(client), self._request.sources
                )
        except EngineError as error:
            self._fail(engine, error)
            return None

    async def _each(
        self, updaters: Iterable[Updater], step: Callable[[Updater], Awaitable[object]]
    ) -> None:
        async def attempt(updater: Updater) -> None:
            try:
                await step(updater)
            except EngineError as error:
                self._updaters.remove(updater)
                self._fail(updater.engine, error)
                if not isinstance(error, NoAnswerError):
                    with suppress(EngineError):
                        await updater.abort()

        attempts = [attempt(updater) for updater in updaters if updater in self._updaters]
        for outcome in await asyncio.gather(*attempts, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def _read(
        self, role: Role, context: TransferContext, *, check: bool, to: Sequence[Updater]
    ) -> None:
        await self._each(to, methodcaller("connect", context))
        if not self._updaters or not (check or set(to) & set(self._updaters)):
            return
        served, expected = mode(updater.served for updater in self._updaters), self._expected[role]
        with reading(self._request.sources[role], served) as tensors:
            named = conform(tensors, served) if role == "target" else tensors
            for bucket in buckets(named, self._request.bucket_bytes):
                if check:
                    peak_of = expected.add(bucket)
                    await self._each(self._updaters, methodcaller("check", role, bucket, peak_of))
                await self._send(to, role, bucket)
                context.gpu_buffer.release()
                if not self._updaters:
                    return
        if check:
            await self._each(self._updaters, methodcaller("check_complete", role, expected.names))

    async def _send(self, updaters: Sequence[Updater], role: Role, bucket: Tensors) -> None:
        """Engines that have the bucket stand paused, so they wait only so long for the rest."""
        clock = asyncio.get_running_loop().time
        timers: list[asyncio.Timeout] = []
        started = clock()

        async def send(updater: Updater) -> None:
            try:
                async with asyncio.timeout(None) as timer:
                    timers.append(timer)
                    try:
                        await updater.send(role, bucket)
                    finally:
                        timers.remove(timer)
            except TimeoutError:
                raise NoAnswerError(
                    f"{updater.client.url} fell far behind the other engines."
                ) from None
            for timer in timers if updater.is_paused else ():
                if timer.when() is None:
                    timer.reschedule(clock() + _STRAGGLER_S + 4 * (clock() - started))

        await self._each(updaters, send)

    async def _release(self, updater: Updater, fleet: Sequence[OpaqueDigests] = ()) -> None:
        own = updater.opaque_target()
        self.reports[updater.client.url] = await updater.release(
            find_mismatch(own, fleet) if own else None
        )
        self._updaters.remove(updater)

    async def _commit(self, updater: Updater) -> None:
        await updater.commit(self._expected, self._request.version)
        if not updater.opaque_target():  # then it need not wait for its peers
            await self._release(updater)

    async def _push(self, context: TransferContext) -> None:
        sources = self._request.sources
        for role in sources:
            self._expected[role] = Expectation(role, (p.layouts[role] for p in self._updaters))
        # A first pass finds bad input, and computes the digests, before any engine is paused.
        for role, source in sources.items():
            if source.repeatable:
                await self._read(role, context, check=True, to=())
        for role, source in sources.items():
            once = not source.repeatable
            lacking = [
                updater
                for updater in self._updaters
                if once or updater.needs_update(self._expected[role])
            ]
            await self._read(role, context, check=once, to=lacking)
        await self._each(self._updaters, self._commit)
        fleet = [own for updater in self._updaters if (own := updater.opaque_target())]
        await self._each(self._updaters, partial(self._release, fleet=fleet))

    async def run(self, engines: Sequence[EngineState]) -> None:
        opened = await asyncio.gather(*map(self._open, engines))
        self._updaters = [updater for updater in opened if updater]
        device = next(iter(self._request.sources.values())).device
        with closing(Staging(p.staging_dir for p in self._updaters if p.staging_dir)) as staging:
            try:
                await self._push(
                    TransferContext(device, self._request.transport, staging, GpuBuffer(device))
                )
            except Exception:  # the source is at fault
                await self._each(self._updaters, self._abandon)
                raise
            except BaseException:
                for updater in self._updaters:
                    self._fail(updater.engine, EngineError("The sync was interrupted. Sync again."))
                raise

    async def _abandon(self, updater: Updater) -> None:
        if not await updater.abort():
            url = updater.client.url
            problem = (
                f"{url} holds part of a push that failed, and stays paused until one succeeds."
            )
            self.reports[url] = EngineReport(url, Verdict.WRONG, problem)
