"""Keeps engines in step with a trainer, and tracks which of them may serve."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from sglang_bridge.client import CONTROL_DEADLINE_S, EngineClient, distinct_urls, resolve_admin_key
from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import Role
from sglang_bridge.weights.digest import summary_of
from weight_sync import distributed
from weight_sync.delta import DeltaEncoder
from weight_sync.errors import SyncError
from weight_sync.report import EngineReport, TransportName
from weight_sync.sources import Target, open_source
from weight_sync.sources.base import PushedDraft, Source
from weight_sync.sources.megatron import Converter
from weight_sync.sources.tensors import TensorSource
from weight_sync.transaction import HANDSHAKE_TIMEOUT_S, SyncRequest, Transaction
from weight_sync.updaters.base import EngineState, TransferContext

_log = logging.getLogger(__name__)


class WeightSync:
    """Pushes weights to a set of engines, and verifies them by digest.

    Keep one instance for a whole run. It remembers what it verified, and so detects restarts and
    weights that changed between syncs.

    Args:
        urls: The engines' base URLs.
        admin_key: The engines' admin key. By default it is read from `SPECROLL_ADMIN_KEY`.
        transport: `file`, `cuda-ipc`, `nccl` or `gloo`. By default each engine gets the best that
            it can use.
        bucket_bytes: How many bytes of tensors are gathered and sent at a time.
        deadline_s: The timeout of each call to an engine and of each broadcast, in seconds.
        converter: For a Megatron target, a function of a parameter's name and whole tensor, which
            returns pairs of a Hugging Face name and a tensor. Where it returns None, the built-in
            conversion applies.
        delta: Whether to send only the target's changed elements, to engines that still hold the
            last one. The trainer then keeps a copy of the target in host memory.
        keep_staged: Whether the `file` transport keeps its files until `close`, since overwriting
            them is faster than making new ones.
        engines_are_idle: Whether no rollout runs during a sync. NCCL is then preferred to files,
            since it is faster, though it pauses an engine for longer.

    Raises:
        ValueError: A URL or the transport is invalid, or a number is not positive.
    """

    def __init__(
        self,
        urls: Sequence[str],
        *,
        admin_key: str | None = None,
        transport: TransportName | None = None,
        bucket_bytes: int = 256 * 2**20,
        deadline_s: float = CONTROL_DEADLINE_S,
        converter: Converter | None = None,
        delta: bool = False,
        keep_staged: bool = True,
        engines_are_idle: bool = False,
    ) -> None:
        if transport not in (None, *get_args(TransportName)):
            raise ValueError(f"`transport` is None or one of {get_args(TransportName)}.")
        if not (bucket_bytes > 0 and deadline_s > 0):
            raise ValueError("`bucket_bytes` and `deadline_s` must be positive.")
        self._key = resolve_admin_key(admin_key)
        self._deadline_s = deadline_s
        encoder = DeltaEncoder() if delta else None
        self._context = TransferContext(transport, engines_are_idle, bucket_bytes, encoder)
        self._keep_staged = keep_staged
        self._engines: dict[str, EngineState] = {}
        self.set_engines(urls)
        self._converter = converter
        self._latest: dict[str, EngineReport] = {}

    def set_engines(self, urls: Sequence[str]) -> None:
        """Replaces the set of engines, and keeps what was verified about those that stay.

        A new one serves only after its first sync.

        Raises:
            ValueError: The list is empty, or a URL is invalid.
        """
        wanted = distinct_urls(urls)
        for url in self._engines.keys() - set(wanted):
            self._context.groups.leave(url)
        self._engines = {
            url: self._engines.get(url)
            or EngineState(EngineClient(url, self._key, self._deadline_s))
            for url in wanted
        }

    def close(self) -> None:
        """Removes the staged files, and leaves the broadcast groups. A later sync makes new ones.

        The files are also removed when this object is freed, or its process ends.
        """
        self._context.staging.discard()
        for url in self._engines:
            self._context.groups.leave(url)

    @property
    def serving(self) -> list[str]:
        """The URLs to sample from: the engines that their latest sync left in service."""
        return [url for url in self._engines if url in self._latest and self._latest[url].serving]

    async def is_intact(self) -> bool:
        """Checks that no engine in service has changed since its last sync.

        It reads no source and pauses nothing. An engine without the plugin cannot be checked, and
        counts as unchanged.

        Returns:
            False if an engine has restarted, holds other weights, is in the middle of a push, has
            an earlier target's prefix cache, or does not answer.
        """

        async def unchanged(engine: EngineState) -> bool:
            try:
                client = engine.client.with_timeout(HANDSHAKE_TIMEOUT_S)
                handshake = await client.handshake()
                actual = await client.weight_digests(list(engine.verified), brief=True)
            except EngineError:
                return False
            same = all(
                actual.summaries.get(role) == summary_of(verified)
                for role, verified in engine.verified.items()
            )
            is_settled = not (actual.in_mid_push or actual.stale_cache)
            return same and handshake.instance == engine.instance and is_settled

        verified = (self._engines[url] for url in self.serving if self._latest[url].has_digests)
        return all(await asyncio.gather(*map(unchanged, verified)))

    async def sync(
        self,
        *,
        target: Target | None = None,
        draft: PushedDraft | None = None,
        version: int | None = None,
        mtp: str | Path | None = None,
    ) -> list[EngineReport]:
        """Makes every engine hold `target`, `draft` or both, and verifies that it does.

        A model that an engine already holds is not sent. An engine that fails is left out of
        `serving`, and is tried again in the next sync. For a DDP, FSDP2 or Megatron target, every
        rank must call this.

        Args:
            target: The policy: a Hugging Face or Megatron model, a list of Megatron chunks, a
                checkpoint folder, or tensors with Hugging Face names. Any MTP layers in it go to
                the engines that speculate with them. It is quantised for a block-FP8 engine.
            draft: A `Draft`, which includes its vocabulary map. Without one, a draft that engines
                hold apart from the target is left alone, and any change in it is reported.
            version: The weight version that engines report for the tokens they generate afterwards.
            mtp: A checkpoint folder with MTP layers, for a `target` that lacks them, as Hugging
                Face models do. With neither, the engines' MTP layers are left alone.

        Returns:
            One report for each engine, in the order of their URLs.

        Raises:
            ValueError: Neither `target` nor `draft` is given.
            SourceError: The weights cannot be read.
            SyncError: No engine is left in service, or a weight is NaN or infinite.
        """
        sources: dict[Role, Source] = {}
        if target is not None:
            sources["target"] = open_source(target, self._converter)
        if draft is not None:
            sources["draft"] = TensorSource(draft.tensors().items())
        if not sources:
            raise ValueError("There is nothing to sync. Give a target, a draft, or both.")
        first = next(iter(sources.values()))
        layers = None if mtp is None else open_source(mtp)
        label = None if version is None else str(version)
        request = SyncRequest(sources, label, layers, first.signature())
        error: BaseException | None
        if distributed.is_follower(first):
            self._latest, error = distributed.follow(first)
        else:
            error = await self._run_transaction(request)
            if first.collective:
                distributed.broadcast_result(self._latest, error)
        if error:
            raise error
        reports = [self._latest[url] for url in self._engines]
        if not self.serving:
            raise SyncError("\n".join(str(report.problem) for report in reports), reports)
        return reports

    async def _run_transaction(self, request: SyncRequest) -> BaseException | None:
        """Runs the sync and records its reports. Returns any error, for all ranks to raise."""
        transaction = Transaction(request, self._context)
        reports = transaction.reports
        try:
            await transaction.run(list(self._engines.values()))
        except (Exception, asyncio.CancelledError) as error:  # the other ranks must hear of it
            return error
        finally:
            for url, report in reports.items():
                self._record(self._engines[url], report, request)
            # An engine that failed may yet read the files, so they must not be overwritten.
            is_clean = all(url in reports and reports[url].serving for url in self._engines)
            if not (self._keep_staged and is_clean):
                self._context.staging.discard()
        return None

    def _record(self, engine: EngineState, report: EngineReport, request: SyncRequest) -> None:
        """Stores an engine's report, and logs a warning if it has just left service."""
        url = engine.client.url
        if "target" in request.sources:
            engine.missed_target = not report.serving
            engine.signature = request.signature if report.serving else None
        before = self._latest.get(url)
        self._latest[url] = report
        if not report.serving and (before is None or before.serving):
            _log.warning("%s is out of service: %s", url, report.problem)
