"""Runs one sync over all engines: it checks the weights, sends what differs, and verifies.

Engines take each step concurrently. One that fails drops out, and the others go on.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from statistics import mode
from typing import get_args

from sglang_bridge.errors import EngineError, MissingPluginError, NoAnswerError
from sglang_bridge.protocol import Layout, Role
from sglang_bridge.weights.tensors import Tensors
from weight_sync.distributed import read_source
from weight_sync.mtp import MtpLayers
from weight_sync.reading import Bucket, prepared, read_ahead
from weight_sync.report import EngineReport, Verdict
from weight_sync.sources.base import Source, buckets
from weight_sync.sources.hf_names import adapt_to_sglang
from weight_sync.transports.cuda_ipc import GpuBuffer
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
    """The models to push in one sync, and their weight version."""

    sources: Mapping[Role, Source]
    version: str | None
    mtp: Source | None
    """The checkpoint from which engines get their MTP layers, if the target has none."""
    signature: str | None
    """What the target's `signature` method returned."""


class Transaction:
    """One sync of all engines. `reports` fills by URL as each engine finishes or fails."""

    def __init__(self, request: SyncRequest, context: TransferContext) -> None:
        self._request = request
        device = next(iter(request.sources.values())).device
        self._context = replace(context, device=device, gpu_buffer=GpuBuffer())
        self._sources = dict(request.sources)
        self._updaters: list[Updater] = []
        self._mtp = MtpLayers((), ())
        self._expected: dict[Role, Expectation] = {}
        self.reports: dict[str, EngineReport] = {}

    def _fail(self, engine: EngineState, error: EngineError) -> None:
        url = engine.client.url
        self.reports[url] = EngineReport(url, Verdict.FAILED, str(error))
        engine.unresponsive = isinstance(error, NoAnswerError)

    async def _open(self, engine: EngineState) -> Updater | None:
        """Returns an engine's updater after a handshake, or reports a failure and returns None."""
        timeout_s = (
            _HANDSHAKE_TIMEOUT_WHEN_FAILING_S if engine.unresponsive else HANDSHAKE_TIMEOUT_S
        )
        client = engine.client.with_timeout(timeout_s)
        engine.unresponsive = False
        roles = self._request.sources
        try:
            try:
                return await PluginUpdater.open(engine, await client.handshake(), roles)
            except MissingPluginError:
                return StockUpdater(engine, await StockEngine.inspect(client), roles)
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
                updater.close()
                if not isinstance(error, NoAnswerError):
                    with suppress(EngineError):
                        await updater.abort()

        attempts = [attempt(updater) for updater in updaters if updater in self._updaters]
        for outcome in await asyncio.gather(*attempts, return_exceptions=True):
            if outcome is not None:
                raise outcome

    @contextmanager
    def _buckets(self, role: Role, *, check: bool, send: bool) -> Iterator[Iterator[Bucket]]:
        """Yields one pass over a model's source, in the form that its engines load."""
        holders, layouts = self._holders(role), self._layouts(role)
        served = mode(updater.served for updater in holders)
        groups = [group for layout in layouts for group in layout.groups]
        # The dtypes in which an engine without the plugin holds its weights are not known.
        is_traced = not any(isinstance(updater, StockUpdater) for updater in holders)
        with read_source(self._sources[role], served) as named:
            if role == "target":
                adapted = adapt_to_sglang(named, served, [*layouts, *self._mtp.layouts])
                named = self._mtp.taken_from(adapted)
            yield prepared(
                buckets(named, self._context.bucket_bytes, groups),
                self._expected[role],
                check=check,
                narrow_for=layouts if is_traced else (),
                encoder=self._context.encoder if send and role == "target" else None,
            )

    async def _read(self, role: Role, *, to: Sequence[Updater]) -> None:
        """Reads one model from its source, a bucket at a time, and sends it to the updaters `to`.

        The first pass over a model also digests it, and validates it against every engine.
        """
        holders = self._holders(role)
        source = self._sources[role]
        check = role not in self._expected
        if not holders or not (check or to):
            return
        served = mode(updater.served for updater in holders)
        if check:
            self._expected[role] = Expectation(role, self._layouts(role))
        with self._buckets(role, check=check, send=bool(to)) as items:
            # A user's iterator may depend on its thread.
            device = source.device if source.repeatable else None
            async with aclosing(read_ahead(items, device)) as ahead:
                async for bucket in ahead:
                    if check:
                        step = methodcaller("check", role, bucket.tensors, bucket.peaks)
                        await self._run_step(holders, step)
                    await self._deliver([one for one in to if one in self._updaters], role, bucket)
                    bucket.tensors.clear()
                    if not self._updaters:
                        return
        if check:
            names = self._expected[role].names
            await self._run_step(holders, methodcaller("check_complete", role, names))
        is_mtp_due = role == "target" and "draft" not in self._sources
        mtp = self._mtp.source(self._request.mtp, served) if is_mtp_due else None
        if mtp:
            self._sources["draft"] = mtp
            await self._read("draft", to=())

    async def _deliver(self, updaters: Sequence[Updater], role: Role, bucket: Bucket) -> None:
        """Sends a bucket, or what changed in it, to the engines that lack it."""
        tensors, patch = bucket.tensors, bucket.patch
        if role == "target" and updaters:  # a draft is loaded whole
            digests = self._expected[role].of(tensors)
            lacking = [updater for updater in updaters if not updater.holds(role, digests)]
            # One that has begun stays in the shared broadcast, since a new group takes seconds.
            stay = any(updater.broadcast for updater in lacking)
            updaters = [
                u for u in updaters if u in lacking or (stay and u.broadcast and u.is_paused)
            ]
            if patch and all(one not in lacking or one.holds(role, patch.base) for one in updaters):
                tensors = patch.tensors
        await self._context.groups.share([one.broadcast for one in updaters if one.broadcast])
        if not any(updater.is_paused for updater in self._updaters):  # joining may take a minute
            await self._run_step(updaters, methodcaller("join", self._context))
        await self._send(updaters, role, tensors)
        self._context.gpu_buffer.release()
        self._context.staging.next_bucket()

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
            for timer in timers:
                if updater.is_paused and timer.when() is None:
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

    def _is_checked_first(self) -> bool:
        """Returns whether the target needs a pass of its own, to find bad input before a pause."""
        signature = self._request.signature
        return self._sources["target"].repeatable and any(
            updater.streams and (signature is None or signature != updater.engine.signature)
            for updater in self._holders("target")
        )

    async def _push(self) -> None:
        if "draft" in self._sources:
            await self._read("draft", to=())
        else:
            self._mtp = MtpLayers(self._layouts("target"), self._layouts("draft"))
        await self._run_step(self._updaters, methodcaller("connect", self._context))
        if "target" in self._sources and self._is_checked_first():
            await self._read("target", to=())
        for role in get_args(Role):  # reading the target may add its MTP layers to the sources
            if role in self._sources:
                expected = self._expected.get(role)
                outdated = [
                    u for u in self._holders(role) if not expected or u.needs_update(expected)
                ]
                await self._read(role, to=outdated)
        await self._run_step(self._updaters, self._commit)
        replicas = list(filter(None, (updater.opaque_target() for updater in self._updaters)))
        await self._run_step(self._updaters, partial(self._release, replicas=replicas))

    async def run(self, engines: Sequence[EngineState]) -> None:
        """Syncs the engines, and fills `reports`.

        An engine's failure becomes its report. An error from the source, or a cancellation, is
        raised.
        """
        opened = await asyncio.gather(*map(self._open, engines))
        self._updaters = [updater for updater in opened if updater]
        self._context.staging.begin(one.staging_dir for one in self._updaters if one.staging_dir)
        try:
            await self._push()
        except Exception:  # the source is at fault
            await self._run_step(self._updaters, self._abort)
            raise
        except BaseException:
            for updater in self._updaters:
                self._fail(updater.engine, EngineError("The sync was interrupted. Sync again."))
                updater.close()
            raise

    async def _abort(self, updater: Updater) -> None:
        """Aborts an engine's update after a source error, and reports it if it must stay paused."""
        if not await updater.abort():
            url = updater.client.url
            problem = (
                f"{url} holds part of a push that failed, and stays paused until one succeeds."
            )
            self.reports[url] = EngineReport(url, Verdict.WRONG, problem)
