"""Runs one sync over all engines: it checks the weights, sends what differs, and verifies.

Engines take each step concurrently. One that fails drops out, and the others go on.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from statistics import mode
from typing import get_args

from sglang_bridge.errors import EngineError, MissingPluginError, NoAnswerError
from sglang_bridge.protocol import Layout, Role
from sglang_bridge.weights.tensors import Tensors
from weight_sync.distributed import read_source
from weight_sync.mtp import MtpLayers
from weight_sync.report import EngineReport, TransportName, Verdict
from weight_sync.sources.base import Source, buckets
from weight_sync.sources.hf_names import adapt_to_sglang
from weight_sync.transports.cuda_ipc import GpuBuffer
from weight_sync.transports.file import Staging
from weight_sync.updaters.base import EngineState, TransferContext, Updater
from weight_sync.updaters.plugin import PluginUpdater
from weight_sync.updaters.stock import StockEngine, StockUpdater
from weight_sync.verify import Expectation, OpaqueDigests, find_mismatch

# All engines wait for the slowest handshake, so one that is gone must not delay them for long.
HANDSHAKE_TIMEOUT_S = 60.0
_HANDSHAKE_TIMEOUT_WHEN_FAILING_S = 5.0
_STRAGGLER_S = 15.0


@dataclass(frozen=True)
class SyncRequest:
    """The models to push in one sync, their weight version, and how to send them."""

    sources: Mapping[Role, Source]
    version: str | None
    transport: TransportName | None
    bucket_bytes: int
    mtp: Source | None = None
    """The checkpoint from which engines get their MTP layers, if the target has none."""


class Transaction:
    """One sync of all engines. `reports` fills by URL as each engine finishes or fails."""

    def __init__(self, request: SyncRequest) -> None:
        self._request = request
        self._sources = dict(request.sources)
        self._updaters: list[Updater] = []
        self._mtp = MtpLayers((), ())
        self._expected: dict[Role, Expectation] = {}
        self.reports: dict[str, EngineReport] = {}

    def _fail(self, engine: EngineState, error: EngineError) -> None:
        url = engine.client.url
        self.reports[url] = EngineReport(url, Verdict.FAILED, str(error))
        engine.unresponsive = isinstance(error, NoAnswerError)
        engine.disconnect()

    async def _open(self, engine: EngineState) -> Updater | None:
        """Returns an engine's updater after a handshake, or reports a failure and returns None."""
        timeout_s = (
            _HANDSHAKE_TIMEOUT_WHEN_FAILING_S if engine.unresponsive else HANDSHAKE_TIMEOUT_S
        )
        client = engine.client.with_timeout(timeout_s)
        engine.unresponsive = False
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

    async def _run_step(
        self, updaters: Iterable[Updater], step: Callable[[Updater], Awaitable[object]]
    ) -> None:
        """Runs `step` concurrently on the updaters still in the sync, and drops those that fail."""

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
        """Reads one model from its source, a bucket at a time, and sends it to the updaters `to`.

        With `check`, it also digests each bucket, and validates it against every engine.
        """
        await self._run_step(to, methodcaller("connect", context))
        holders = self._holders(role)
        if not holders or not (check or set(to) & set(holders)):
            return
        served, expected = mode(updater.served for updater in holders), self._expected[role]
        layouts = self._layouts(role)
        groups = [group for layout in layouts for group in layout.groups]
        with read_source(self._sources[role], served) as named:
            if role == "target":
                adapted = adapt_to_sglang(named, served, [*layouts, *self._mtp.layouts])
                named = self._mtp.taken_from(adapted)
            for bucket in buckets(named, self._request.bucket_bytes, groups):
                if check:
                    peak_of = expected.add(bucket)
                    await self._run_step(holders, methodcaller("check", role, bucket, peak_of))
                await self._send(to, role, bucket)
                context.gpu_buffer.release()
                if not self._updaters:
                    return
        if check:
            await self._run_step(holders, methodcaller("check_complete", role, expected.names))
        is_mtp_due = role == "target" and "draft" not in self._sources
        if is_mtp_due and (mtp := self._mtp.source(self._request.mtp, served)):
            self._sources["draft"] = mtp

    def _holders(self, role: Role) -> list[Updater]:
        return [updater for updater in self._updaters if role in updater.layouts]

    def _layouts(self, role: Role) -> list[Layout]:
        """Returns the distinct layouts of a model among the engines."""
        distinct: list[Layout] = []
        for updater in self._holders(role):
            if updater.layouts[role] not in distinct:
                distinct.append(updater.layouts[role])
        return distinct

    async def _send(self, updaters: Sequence[Updater], role: Role, bucket: Tensors) -> None:
        """Sends one bucket to several engines, and fails any that falls far behind.

        An engine that has the bucket may be paused, so the rest get only a limited time more.
        """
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

        await self._run_step(updaters, send)

    async def _release(self, updater: Updater, replicas: Sequence[OpaqueDigests] = ()) -> None:
        """Gets an engine's verdict, after comparing any opaque tensors with those of `replicas`."""
        opaque = updater.opaque_target()
        self.reports[updater.client.url] = await updater.release(
            find_mismatch(opaque, replicas) if opaque else None
        )
        self._updaters.remove(updater)

    async def _commit(self, updater: Updater) -> None:
        await updater.commit(self._expected, self._request.version)
        if not updater.opaque_target():  # no comparison with other engines is needed
            await self._release(updater)

    async def _push(self, context: TransferContext) -> None:
        if "draft" not in self._sources:
            self._mtp = MtpLayers(self._layouts("target"), self._layouts("draft"))
        # A first pass finds bad input, and computes the digests, before any engine is paused.
        for role in get_args(Role):
            if role in self._sources and self._sources[role].repeatable:
                self._expected[role] = Expectation(role, self._layouts(role))
                await self._read(role, context, check=True, to=())
        for role in get_args(Role):  # reading the target may add its MTP layers to the sources
            if role not in self._sources:
                continue
            outdated, is_unread = self._holders(role), role not in self._expected
            if is_unread:
                self._expected[role] = Expectation(role, self._layouts(role))
            else:
                outdated = [one for one in outdated if one.needs_update(self._expected[role])]
            await self._read(role, context, check=is_unread, to=outdated)
        await self._run_step(self._updaters, self._commit)
        replicas = [opaque for updater in self._updaters if (opaque := updater.opaque_target())]
        await self._run_step(self._updaters, partial(self._release, replicas=replicas))

    async def run(self, engines: Sequence[EngineState]) -> None:
        """Syncs the engines, and fills `reports`.

        An engine's failure becomes its report. An error from the source, or a cancellation, is
        raised.
        """
        opened = await asyncio.gather(*map(self._open, engines))
        self._updaters = [updater for updater in opened if updater]
        device = next(iter(self._request.sources.values())).device
        with closing(
            Staging(updater.staging_dir for updater in self._updaters if updater.staging_dir)
        ) as staging:
            try:
                await self._push(
                    TransferContext(device, self._request.transport, staging, GpuBuffer(device))
                )
            except Exception:  # the source is at fault
                await self._run_step(self._updaters, self._abort)
                raise
            except BaseException:
                for updater in self._updaters:
                    self._fail(updater.engine, EngineError("The sync was interrupted. Sync again."))
                raise

    async def _abort(self, updater: Updater) -> None:
        """Aborts an engine's update after a source error, and reports it if it must stay paused."""
        if not await updater.abort():
            url = updater.client.url
            problem = (
                f"{url} holds part of a push that failed, and stays paused until one succeeds."
            )
            self.reports[url] = EngineReport(url, Verdict.WRONG, problem)
