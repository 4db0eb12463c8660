"""slime's engines, which it starts, replaces and pushes targets to behind its router."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from draft import Draft
from sglang_bridge import router
from sglang_bridge.client import EngineClient, resolve_admin_key
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import Digests, Handshake, Layout
from specroll.slime.shared_store import FleetInfo
from specroll.slime.target_check import TargetCheck
from weight_sync import EngineReport, SyncError, Verdict, WeightSync
from weight_sync.transaction import HANDSHAKE_TIMEOUT_S


class SlimeEngines:
    def __init__(self, router_url: str) -> None:
        self._router = router_url
        self.admin_key = resolve_admin_key()
        self.targets = TargetCheck()
        self.fleet: FleetInfo | None = None
        self.serving: list[str] = []
        self._deregistered: set[str] = set()
        self._known: set[str] = set()
        self._sync: WeightSync | None = None
        self._layouts: dict[str, Layout] = {}

    def client(self, url: str) -> EngineClient:
        return EngineClient(url, self.admin_key)

    def quick_client(self, url: str) -> EngineClient:
        """Returns a client for calls that all engines wait on, which one must not hold up."""
        return self.client(url).with_timeout(HANDSHAKE_TIMEOUT_S)

    async def discover(self) -> list[str]:
        listed = set(await router.engines_behind([self._router]))
        if listed - self._known:  # slime has replaced what had died
            self._deregistered &= set(await self.handshakes(sorted(self._deregistered)))
        self._known = listed | self._deregistered
        return sorted(self._known)

    async def handshakes(self, urls: Sequence[str]) -> dict[str, Handshake]:
        found = await asyncio.gather(
            *(self.quick_client(u).handshake() for u in urls), return_exceptions=True
        )
        return {
            url: one for url, one in zip(urls, found, strict=True) if isinstance(one, Handshake)
        }

    async def _targets(self, handshakes: dict[str, Handshake]) -> dict[str, tuple[Layout, Digests]]:
        held = {}

        async def ask(url: str, instance: str) -> None:
            with suppress(EngineError):  # the monitor's own questions will say so
                if instance not in self._layouts:
                    self._layouts[instance] = (await self.quick_client(url).layouts())["target"]
                digests = (await self.quick_client(url).weight_digests()).roles["target"]
                held[url] = (self._layouts[instance], digests)

        await asyncio.gather(
            *(ask(url, handshake.instance) for url, handshake in handshakes.items())
        )
        return held

    async def _push(self, urls: list[str], draft: Draft) -> Sequence[EngineReport]:
        self._sync = self._sync or WeightSync(urls, admin_key=self.admin_key)
        self._sync.set_engines(urls)
        try:
            return await self._sync.sync(draft=draft)
        except SyncError as error:
            if not error.reports:
                raise
            return error.reports

    async def _update_router(self, reports: Sequence[EngineReport]) -> None:
        """The router would go on sending requests to a wrong engine, or to a paused one."""
        for report in reports:
            if report.serving and report.url in self._deregistered:
                await router.add_worker(self._router, report.url)
                self._deregistered.remove(report.url)
            elif not report.serving:
                await router.remove_worker(self._router, report.url)
                self._deregistered.add(report.url)

    async def reconcile(self, rollout_id: int | None, draft: Draft | None) -> list[EngineReport]:
        """Without a `draft` of ours, nothing is pushed. An evaluation has no `rollout_id`."""
        urls = await self.discover()
        if draft is None:
            reports = [EngineReport(url, Verdict.UNVERIFIABLE, has_digests=False) for url in urls]
        else:
            reports = list(await self._push(urls, draft))
        handshakes = await self.handshakes([report.url for report in reports if report.serving])
        held = await self._targets(handshakes)
        if held:
            kinds = {layout.model_dump_json(): layout for layout, _ in held.values()}
            first = next(iter(handshakes.values()))
            self.fleet = FleetInfo(first.served, list(kinds.values()), first.draft_steps)
        mismatches = self.targets.mismatches(held)
        if rollout_id is not None:
            self.targets.remember(
                rollout_id, {u: own for u, own in held.items() if u not in mismatches}
            )
        for index, report in enumerate(reports):
            if drift := mismatches.get(report.url):
                problem = "its target differs from that of most engines, until slime's next push"
                drifts = (*report.drifts, drift)
                reports[index] = replace(
                    report, verdict=Verdict.WRONG, problem=problem, drifts=drifts, restarted=False
                )
            elif (
                report.verdict is Verdict.VERIFIED
                and report.url in held
                and held[report.url][0].opaque
            ):
                problem = "parts of its target, quantised perhaps, are only compared among engines"
                reports[index] = replace(report, verdict=Verdict.UNVERIFIABLE, problem=problem)
        self.serving = [report.url for report in reports if report.serving]
        if self.serving:
            await self._update_router(reports)
        return reports

    async def counts(self) -> dict[str, tuple[str, AcceptCounts]]:
        """Each engine's process, and all that it has counted so far."""
        return {
            url: (
                handshake.instance,
                AcceptCounts.binned(handshake.accept_histogram, handshake.idle_steps),
            )
            for url, handshake in (await self.handshakes(self.serving)).items()
        }
