"""Keeps the draft in sync on the engines behind slime's router."""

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
    """The engines of a slime run.

    slime starts them, replaces them and pushes the target. This class pushes the draft, compares
    the targets, and removes from the router any engine that must not serve.
    """

    def __init__(self, router_url: str, targets: TargetCheck) -> None:
        self._router = router_url
        self.admin_key = resolve_admin_key()
        self._target_check = targets
        self.is_disaggregated = False
        """Whether prefill and decode run on separate engines."""
        self.fleet: FleetInfo | None = None
        self.serving: list[str] = []
        self._deregistered: set[str] = set()
        self._known: set[str] = set()
        self._sync: WeightSync | None = None
        self._layouts: dict[str, Layout] = {}

    def client(self, url: str) -> EngineClient:
        return EngineClient(url, self.admin_key)

    def quick_client(self, url: str) -> EngineClient:
        """Returns a client with a short timeout, so that one hung engine cannot stall all."""
        return self.client(url).with_timeout(HANDSHAKE_TIMEOUT_S)

    async def discover(self) -> list[str]:
        """Returns the URLs of all engines, including those that were removed from the router."""
        types = await router.worker_types(self._router)
        self.is_disaggregated = not router.DISAGGREGATED_TYPES.isdisjoint(types.values())
        listed = set(types)
        if listed - self._known:  # slime has replaced dead engines
            self._deregistered &= set(await self.handshakes(sorted(self._deregistered)))
        self._known = listed | self._deregistered
        return sorted(self._known)

    async def handshakes(self, urls: Sequence[str]) -> dict[str, Handshake]:
        """Returns the handshake of each engine that answers, by URL."""
        found = await asyncio.gather(
            *(self.quick_client(u).handshake() for u in urls), return_exceptions=True
        )
        return {
            url: one for url, one in zip(urls, found, strict=True) if isinstance(one, Handshake)
        }

    async def _targets(self, handshakes: dict[str, Handshake]) -> dict[str, tuple[Layout, Digests]]:
        """Returns the target's layout and digests for each engine that answers, by URL."""
        targets = {}

        async def ask(url: str, instance: str) -> None:
            with suppress(EngineError):  # the monitor's checks will report it
                if instance not in self._layouts:
                    self._layouts[instance] = (await self.quick_client(url).layouts())["target"]
                digests = (await self.quick_client(url).weight_digests()).roles["target"]
                targets[url] = (self._layouts[instance], digests)

        await asyncio.gather(
            *(ask(url, handshake.instance) for url, handshake in handshakes.items())
        )
        return targets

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
        """Removes from the router the engines that must not serve, and adds back the recovered.

        The router would otherwise keep sending requests to a wrong or paused engine.
        """
        for report in reports:
            if report.serving and report.url in self._deregistered:
                await router.add_worker(self._router, report.url)
                self._deregistered.remove(report.url)
            elif not report.serving:
                await router.remove_worker(self._router, report.url)
                self._deregistered.add(report.url)

    async def reconcile(self, rollout_id: int | None, draft: Draft | None) -> list[EngineReport]:
        """Syncs the draft, compares the engines' targets, and returns a report per engine.

        If `draft` is None, nothing is pushed. `rollout_id` is None for an evaluation.
        """
        urls = await self.discover()
        if draft is None:
            reports = [EngineReport(url, Verdict.UNVERIFIABLE, has_digests=False) for url in urls]
        else:
            reports = list(await self._push(urls, draft))
        handshakes = await self.handshakes([report.url for report in reports if report.serving])
        targets = await self._targets(handshakes)
        if targets:
            kinds = {layout.model_dump_json(): layout for layout, _ in targets.values()}
            first = next(iter(handshakes.values()))
            self.fleet = FleetInfo(first.served, list(kinds.values()), first.draft_steps)
        mismatches = self._target_check.mismatches(targets)
        agreeing = {url: target for url, target in targets.items() if url not in mismatches}
        self._target_check.observe_engines(rollout_id, agreeing)
        for index, report in enumerate(reports):
            if drift := mismatches.get(report.url):
                problem = "its target differs from that of most engines, until slime's next push"
                drifts = (*report.drifts, drift)
                reports[index] = replace(
                    report, verdict=Verdict.WRONG, problem=problem, drifts=drifts, restarted=False
                )
            elif (
                report.verdict is Verdict.VERIFIED
                and report.url in targets
                and targets[report.url][0].opaque
            ):
                problem = "parts of its target, quantised perhaps, are only compared among engines"
                reports[index] = replace(report, verdict=Verdict.UNVERIFIABLE, problem=problem)
        self.serving = [report.url for report in reports if report.serving]
        if self.serving and not self.is_disaggregated:  # only slime can register such an engine
            await self._update_router(reports)
        return reports

    async def counts(self) -> dict[str, tuple[str, AcceptCounts]]:
        """Returns each serving engine's instance id and its accept counts since it started."""
        return {
            url: (
                handshake.instance,
                AcceptCounts.binned(handshake.accept_histogram, handshake.idle_steps),
            )
            for url, handshake in (await self.handshakes(self.serving)).items()
        }
