"""Keeps a fleet in step with a trainer, and knows which engines may serve."""

import asyncio
import logging
from collections.abc import Sequence
from typing import get_args

from draft import Draft
from sglang_bridge.client import CONTROL_DEADLINE_S, EngineClient, distinct_urls, resolve_admin_key
from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import Role
from weight_sync import distributed
from weight_sync.errors import SyncError
from weight_sync.report import EngineReport, TransportName
from weight_sync.sources import Target, open_source
from weight_sync.sources.base import Source
from weight_sync.sources.tensors import TensorSource
from weight_sync.transaction import HANDSHAKE_TIMEOUT_S, SyncRequest, Transaction
from weight_sync.updaters.base import EngineState

_log = logging.getLogger(__name__)


class WeightSync:
    """Pushes to the engines at `urls`. Keep it for a whole run: it remembers what it proved."""

    def __init__(
        self,
        urls: Sequence[str],
        *,
        admin_key: str | None = None,
        transport: TransportName | None = None,
        bucket_bytes: int = 256 * 2**20,
        deadline_s: float = CONTROL_DEADLINE_S,
    ) -> None:
        if transport not in (None, *get_args(TransportName)):
            raise ValueError(f"`transport` is None or one of {get_args(TransportName)}.")
        if not (bucket_bytes > 0 and deadline_s > 0):
            raise ValueError("`bucket_bytes` and `deadline_s` must be positive.")
        self._key, self._deadline_s = resolve_admin_key(admin_key), deadline_s
        self._engines: dict[str, EngineState] = {}
        self.set_engines(urls)
        self._transport = transport
        self._bucket_bytes = bucket_bytes
        self._latest: dict[str, EngineReport] = {}

    def set_engines(self, urls: Sequence[str]) -> None:
        """For a fleet that changes. What was proved of the engines that stay is kept."""
        wanted = distinct_urls(urls)
        for url in self._engines.keys() - set(wanted):
            self._engines[url].disconnect()
        self._engines = {
            url: self._engines.get(url)
            or EngineState(EngineClient(url, self._key, self._deadline_s))
            for url in wanted
        }

    @property
    def serving(self) -> list[str]:
        """The engines to sample from: those that their latest sync left in service."""
        return [url for url in self._engines if url in self._latest and self._latest[url].serving]

    async def is_intact(self) -> bool:
        """Whether each engine in service is still the process that was proved, with those weights.

        It reads no source and pauses nothing. An engine without the plugin is taken on trust.
        """

        async def unchanged(engine: EngineState) -> bool:
            try:
                client = engine.client.with_timeout(HANDSHAKE_TIMEOUT_S)
                handshake, held = await client.handshake(), await client.weight_digests()
            except EngineError:
                return False
            same = all(
                held.roles.get(role) == verified for role, verified in engine.verified.items()
            )
            return same and handshake.instance == engine.instance and not held.in_mid_push

        verified = (self._engines[url] for url in self.serving if self._latest[url].has_digests)
        return all(await asyncio.gather(*map(unchanged, verified)))

    async def sync(
        self,
        *,
        target: Target | None = None,
        draft: Draft | None = None,
        version: int | None = None,
    ) -> list[EngineReport]:
        """Make every engine hold `target`, `draft` or both, and prove it. One report per engine.

        `version` becomes the label of what the target generates. What an engine already holds is
        not sent. An engine that fails is left out of `serving` and tried again next time; this
        raises only if none is left. Every rank calls it for a DDP, FSDP2 or Megatron target.
        """
        sources: dict[Role, Source] = {}
        if target is not None:
            sources["target"] = open_source(target)
        if draft is not None:
            sources["draft"] = TensorSource(draft.tensors().items())
        if not sources:
            raise ValueError("There is nothing to sync. Give a target, a draft, or both.")
        first, label = next(iter(sources.values())), None if version is None else str(version)
        error: BaseException | None
        if distributed.is_follower(first):
            self._latest, error = distributed.follow(first)
        else:
            error = await self._lead(
                SyncRequest(sources, label, self._transport, self._bucket_bytes)
            )
            if first.collective:
                distributed.announce(self._latest, error)
        if error:
            raise error
        reports = [self._latest[url] for url in self._engines]
        if not self.serving:
            raise SyncError("\n".join(str(report.problem) for report in reports), reports)
        return reports

    async def _lead(self, request: SyncRequest) -> BaseException | None:
        transaction, with_target = Transaction(request), "target" in request.sources
        reports = transaction.reports
        try:
            await transaction.run(list(self._engines.values()))
        except (Exception, asyncio.CancelledError) as error:  # the other ranks must hear of it
            return error
        finally:
            for url, report in reports.items():
                self._record(self._engines[url], report, with_target)
        return None

    def _record(self, engine: EngineState, report: EngineReport, with_target: bool) -> None:
        url = engine.client.url
        if with_target:
            engine.missed_target = not report.serving
        before, self._latest[url] = self._latest.get(url), report
        if not report.serving and (before is None or before.serving):
            _log.warning("%s is out of service: %s", url, report.problem)
