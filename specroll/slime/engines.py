"""Keeps the draft in sync on the engines behind slime's router."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from draft.base import BaseDraft
from sglang_bridge import router
from sglang_bridge.client import EngineClient, resolve_admin_key
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import Digests, Handshake, Layout, Role, WeightDigests
from sglang_bridge.weights.digest import BESIDE_WEIGHTS, Drift
from specroll.errors import HealthError
from specroll.slime.digest_history import EngineWeights
from specroll.slime.mtp_check import MtpCheck
from specroll.slime.shared_store import FleetInfo
from specroll.slime.target_check import TargetCheck
from specroll.trainer.predict_accept import drafting_of
from weight_sync import EngineReport, SyncError, Verdict, WeightSync
from weight_sync.report import describe_opaque
from weight_sync.transaction import HANDSHAKE_TIMEOUT_S
from weight_sync.verify import unpushed_drift

T = TypeVar("T")


@dataclass(frozen=True)
class _Pushed:
    """A draft, and the summary of its digests on each engine that was verified to hold it."""

    draft: BaseDraft
    held: dict[str, str | None]


def _layout_ids(weights: EngineWeights) -> list[str]:
    return sorted({layout.id for layout, _ in weights.values()})


def _only_dtype(drafts: Iterable[Layout]) -> str | None:
    """Returns the dtype of the weights in these drafts, if all have the same."""
    distinct = {layout.id: layout for layout in drafts}.values()
    dtypes = {s.dtype for layout in distinct for s in layout.shards if s.name not in BESIDE_WEIGHTS}
    return dtypes.pop() if len(dtypes) == 1 else None


def _with_target(report: EngineReport, layout: Layout, drift: Drift | None) -> EngineReport:
    """Adds to a report how the engine's target compares with the other engines'."""
    if drift:
        problem = "its target differs from that of most engines, until slime's next push"
        drifts = (*report.drifts, drift)
        return replace(
            report, verdict=Verdict.WRONG, problem=problem, drifts=drifts, restarted=False
        )
    if report.verdict is Verdict.VERIFIED and layout.opaque:
        problem = f"in its target, {describe_opaque([layout])}, except among engines"
        return replace(report, verdict=Verdict.UNVERIFIABLE, problem=problem)
    return report


class SlimeEngines:
    """The engines of a slime run.

    slime starts them, replaces them and pushes the target. This class pushes the draft, compares
    the targets, and removes from the router any engine that must not serve. With `keeps_cache`,
    slime means the prefix cache to outlast its pushes, so only a push of a draft flushes it.
    """

    def __init__(
        self, router_url: str, targets: TargetCheck, mtp: MtpCheck, *, keeps_cache: bool = False
    ) -> None:
        self._router = router_url
        self._keeps_cache = keeps_cache
        self._pushed: _Pushed | None = None
        self.admin_key = resolve_admin_key()
        self._target_check, self._mtp_check = targets, mtp
        self.is_disaggregated = False
        """Whether prefill and decode run on separate engines."""
        self.fleet: FleetInfo | None = None
        self.serving: list[str] = []
        self._deregistered: set[str] = set()
        self._known: set[str] = set()
        self._sync: WeightSync | None = None
        self._layouts: dict[str, dict[Role, Layout]] = {}
        self._first_drafts: dict[str, Digests] = {}

    def take_over(self, earlier: "SlimeEngines") -> None:
        """Ends the object of a failed job, and adopts the engines that it took off the router."""
        if earlier._sync:
            earlier._sync.close()
        if earlier._router == self._router:
            self._deregistered = set(earlier._deregistered)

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

    async def _ask_each(
        self, urls: Sequence[str], ask: Callable[[EngineClient], Awaitable[T]]
    ) -> dict[str, T]:
        """Returns the reply of each engine that answers, by URL."""
        asked = (ask(self.quick_client(url)) for url in urls)
        replies = zip(urls, await asyncio.gather(*asked, return_exceptions=True), strict=True)
        return {url: reply for url, reply in replies if not isinstance(reply, BaseException)}

    async def handshakes(self, urls: Sequence[str]) -> dict[str, Handshake]:
        return await self._ask_each(urls, EngineClient.handshake)

    async def _digests(
        self, handshakes: dict[str, Handshake], roles: list[Role]
    ) -> dict[str, WeightDigests]:
        """Returns the digests of each engine that answers for all its ranks, by URL."""
        found: dict[str, WeightDigests] = {}
        details: dict[str, Digests] = {}

        async def ask(url: str, *, brief: bool) -> None:
            found.pop(url, None)
            handshake = handshakes[url]
            with suppress(EngineError):  # the monitor's checks will report it
                if handshake.instance not in self._layouts:  # the first call traces, which is slow
                    self._layouts[handshake.instance] = await self.client(url).layouts()
                found[url] = reply = await self.quick_client(url).weight_digests(roles, brief=brief)
                details.update({reply.summaries[role]: one for role, one in reply.roles.items()})

        # Equal engines share one copy of the digests, which only the first has to send.
        reached = [url for url, handshake in handshakes.items() if handshake.reaches_all_ranks]
        await asyncio.gather(*(ask(url, brief=url != reached[0]) for url in reached))
        for url in list(found):
            if not details.keys() >= set(found[url].summaries.values()):
                await ask(url, brief=False)
        for reply in found.values():
            reply.roles = {role: details[summary] for role, summary in reply.summaries.items()}
        return found

    @property
    def layouts(self) -> dict[str, Layout]:
        """The layouts of all engines so far, by id."""
        return {one.id: one for roles in self._layouts.values() for one in roles.values()}

    async def _without_push(self, url: str, digests: WeightDigests, of: Handshake) -> EngineReport:
        """Returns the report on an engine that specroll pushes nothing to."""
        report = EngineReport(url, Verdict.VERIFIED, synced_draft=of.digests_draft("in_target"))
        if of.digests_draft("own"):
            first = self._first_drafts.setdefault(of.instance, digests.roles["draft"])
            if drift := unpushed_drift(self._layouts[of.instance]["draft"], first, digests):
                report = replace(report, drifts=(drift,))
        if self._keeps_cache or not digests.stale_cache:
            return report
        try:
            await self.quick_client(url).post("flush_cache", {})
        except EngineError:
            problem = "its prefix cache is that of an earlier target, and it is too busy to flush"
            return replace(report, verdict=Verdict.UNVERIFIABLE, problem=problem)
        return replace(report, had_stale_cache=True)

    async def has_old_cache(self) -> bool:
        """Returns whether some engine's prefix cache has outlasted a push of slime's."""
        replies = await self._ask_each(self.serving, lambda one: one.weight_digests([], brief=True))
        return any(reply.stale_cache for reply in replies.values())

    async def _held_drafts(self, urls: Sequence[str]) -> dict[str, str | None]:
        replies = await self._ask_each(urls, lambda one: one.weight_digests(["draft"], brief=True))
        return {
            url: one.summaries.get("draft") for url, one in replies.items() if not one.unverified
        }

    async def _push(self, urls: list[str], draft: BaseDraft) -> Sequence[EngineReport]:
        """Syncs the draft. Since that flushes an old cache, one that is kept needs a reason."""
        held = self._pushed.held if self._pushed and self._pushed.draft is draft else {}
        if held.keys() == set(urls) and await self._held_drafts(urls) == held:
            return [EngineReport(url, Verdict.VERIFIED, synced_draft=True) for url in urls]
        self._sync = self._sync or WeightSync(urls, admin_key=self.admin_key)
        self._sync.set_engines(urls)
        try:
            reports = await self._sync.sync(draft=draft)
        except SyncError as error:
            if not error.reports:
                raise
            reports = list(error.reports)
        if not self._keeps_cache:
            return reports
        verified = [report.url for report in reports if report.verdict is Verdict.VERIFIED]
        self._pushed = _Pushed(draft, await self._held_drafts(verified))
        return [replace(report, had_stale_cache=False) for report in reports]

    async def _update_router(self, reports: Sequence[EngineReport]) -> None:
        """Removes from the router the engines that must not serve, and adds back the recovered.

        The router would otherwise keep sending requests to a wrong or paused engine.
        """
        unfit = {report.url: report.problem for report in reports if not report.serving}
        if unfit and not await router.can_remove_workers(self._router):
            for url in await self.handshakes(list(unfit)):  # it drops dead engines by itself
                raise HealthError(
                    f"{url} must not serve, and miles' own router cannot drop it: {unfit[url]}. "
                    "Start the run again. Without --use-miles-router it would go on."
                )
            return
        for report in reports:
            if report.serving and report.url in self._deregistered:
                await router.add_worker(self._router, report.url)
                self._deregistered.remove(report.url)
            elif not report.serving:
                await router.remove_worker(self._router, report.url)
                self._deregistered.add(report.url)

    async def reconcile(
        self, rollout_id: int | None, draft: BaseDraft | None
    ) -> list[EngineReport]:
        """Syncs the draft, compares the engines' targets, and returns a report per engine.

        If `draft` is None, nothing is pushed. `rollout_id` is None for an evaluation.
        """
        urls = await self.discover()
        if draft is None:
            reports = [EngineReport(url, Verdict.UNVERIFIABLE, has_digests=False) for url in urls]
        else:
            reports = list(await self._push(urls, draft))
        handshakes = await self.handshakes([report.url for report in reports if report.serving])
        # A draft that has just been pushed is verified already.
        digests = await self._digests(handshakes, ["target"] if draft else ["target", "draft"])
        with_mtp = [url for url in digests if handshakes[url].digests_draft("in_target")]

        def weights(role: Role, urls: Iterable[str]) -> EngineWeights:
            layouts = {url: self._layouts[handshakes[url].instance][role] for url in urls}
            return {url: (layout, digests[url].roles[role]) for url, layout in layouts.items()}

        targets, mtp = weights("target", digests), weights("draft", with_mtp)
        if targets:
            first, held = next(iter(handshakes.values())), self._layouts.values()
            self.fleet = FleetInfo(
                first.served,
                _layout_ids(targets),
                drafting_of(first),
                _layout_ids(mtp),
                _only_dtype(roles["draft"] for roles in held if draft and "draft" in roles),
            )
        self._mtp_check.observe_engines(rollout_id, mtp, targets)
        mismatches = self._target_check.mismatches(targets)
        agreeing = {url: target for url, target in targets.items() if url not in mismatches}
        self._target_check.observe_engines(rollout_id, agreeing)
        for index, report in enumerate(reports):
            url = report.url
            if draft is None and url in digests:
                reports[index] = await self._without_push(url, digests[url], handshakes[url])
            if url in targets:
                reports[index] = _with_target(reports[index], targets[url][0], mismatches.get(url))
        self.serving = [report.url for report in reports if report.serving]
        if self.serving and not self.is_disaggregated:  # only slime can register such an engine
            await self._update_router(reports)
        return reports

    async def counts(self) -> dict[str, tuple[str, AcceptCounts]]:
        """Returns each serving engine's instance id and its accept counts since it started."""
        return {
            url: (
                one.instance,
                AcceptCounts.binned(one.accept_histogram, one.idle_steps, one.alone_histogram),
            )
            for url, one in (await self.handshakes(self.serving)).items()
        }

    async def weight_version(self) -> int | None:
        """Returns the newest numbered weight version among the serving engines, if one has any."""
        replies = await self._ask_each(self.serving, lambda one: one.get("model_info"))
        versions = [str(reply.get("weight_version")) for reply in replies.values()]
        return max((int(version) for version in versions if version.isdecimal()), default=None)
