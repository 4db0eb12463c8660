"""Examines the engines after each sync, and keeps what it last found."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollout.metrics import Metrics, accept_metrics, fleet_accept_metrics
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.engine_status import ServerInfo
from sglang_bridge.probe import Probe
from sglang_bridge.protocol import Handshake
from specroll.asyncio_utils import run_sync
from specroll.config.settings import MonitorSettings
from specroll.monitor.alarms import ADVICE, Alarm
from specroll.monitor.collect import examine
from specroll.monitor.diagnose import (
    MIN_TOLERANCE,
    EngineHealth,
    calibrated_tolerance,
    diagnose,
    policy_is_not_finite,
    probe_alarms,
)
from specroll.monitor.policy import Precision
from specroll.monitor.probe_schedule import ProbeSchedule
from specroll.monitor.traffic import Traffic
from weight_sync import EngineReport, Verdict

_FAILING_DEADLINE_S = 5.0


class FleetCheck:
    """Reads the engines' settings, runs any probe that is due, and diagnoses the results."""

    def __init__(
        self,
        settings: MonitorSettings,
        client_for: Callable[[str], EngineClient],
        *,
        check_grammars: bool,
        algorithm: str | None,
    ) -> None:
        self._settings = settings
        self._client_for = client_for
        self._check_grammars = check_grammars
        self._algorithm = algorithm
        self._probe: Probe | None = None
        self._is_probe_frozen = False
        self.schedule = ProbeSchedule(settings.probe_every)
        self._has_probed = False
        """Whether the last check ran the probe, or had to do without."""
        self._tolerance: float | None = None
        self._grammar_checked: set[str] = set()
        self._latest: list[tuple[EngineReport, EngineHealth]] = []
        self._judged: dict[str, EngineHealth] = {}
        """By engine, the last probe that is not waiting for its prediction."""
        self._waiting_replies: list[list[list[int]]] = []
        self.why_engines_ended: dict[str, str] = {}
        """By URL, what is known about engines that have been restarted since the last check."""

    def freeze_probe(
        self,
        prompts: Sequence[Sequence[int] | str],
        grammar: Mapping[str, Any],
        *,
        provisional: bool = False,
    ) -> None:
        """Sets the probe's prompts and grammar, unless they are frozen already.

        A run keeps its first prompts as its probe, so that readings can be compared. A
        `provisional` probe is used only until the next call.
        """
        settings = self._settings
        prompt_limits = [info.max_tokens - settings.probe_tokens for info in self._infos]
        context = min([settings.probe_context, *prompt_limits])
        grammar = grammar if settings.probe_with_grammar else {}
        tails = [prompt[-context:] for prompt in prompts[: settings.probe_prompts]]
        if not self._is_probe_frozen:
            self._probe = Probe(tails, settings.probe_tokens, grammar)
            self._is_probe_frozen = not provisional
            self.schedule.call_for_one()

    @property
    def frozen_probe(self) -> Probe | None:
        return self._probe if self._is_probe_frozen else None

    def restore_probe(self, probe: Probe | None) -> None:
        """Restores the probe that a checkpoint saved."""
        self._probe, self._is_probe_frozen = probe, probe is not None

    @property
    def _infos(self) -> list[ServerInfo]:
        return [health.status.info for _, health in self._latest if health.status]

    @property
    def draft_tokens(self) -> int:
        """The most tokens in any engine's verify step, including the one that is not drafted."""
        return max((info.speculative_num_draft_tokens or 1 for info in self._infos), default=1)

    @property
    def draft_steps(self) -> int:
        """The most draft tokens that a step of any engine can accept."""
        return max((info.draft_depth for info in self._infos), default=0)

    @property
    def steps_vary(self) -> bool:
        adapts = any(one.draft and one.draft.adapts for one in self.handshakes())
        return adapts or any(info.speculative_adaptive for info in self._infos)

    @property
    def draft_is_verified(self) -> bool:
        return any(health.draft_is_verified for _, health in self._latest)

    @property
    def policy_is_not_finite(self) -> bool:
        """Whether the last check found that the policy gives the engines no finite log-probs."""
        return policy_is_not_finite([health for _, health in self._latest])

    def _evidence(
        self, report: EngineReport, traffic: Traffic
    ) -> tuple[EngineClient, EngineHealth]:
        engine = self._client_for(report.url)
        if not report.serving:  # it may hang, but its settings may show why it failed
            engine = engine.with_timeout(_FAILING_DEADLINE_S)
        why_it_ended = self.why_engines_ended.pop(report.url, None)
        return engine, EngineHealth(
            report.url,
            problem=None if report.serving else report.problem,
            unverifiable=report.problem if report.verdict is Verdict.UNVERIFIABLE else None,
            drifts=report.drifts,
            # The sync cannot recognise an engine that has come back at another URL.
            restarted=report.restarted or why_it_ended is not None,
            why_it_ended=why_it_ended,
            has_stale_cache=report.had_stale_cache,
            draft_is_verified=report.serving and report.synced_draft,
            target_is_verified=report.serving and report.has_digests,
            needed_algorithm=self._algorithm,
            concurrency=traffic.concurrency,
            broke_grammar=traffic.grammar_failures.get(report.url),
        )

    async def _examine(
        self, engines: Sequence[tuple[EngineClient, EngineHealth]], probe: Probe | None
    ) -> list[list[list[int]]]:
        """Examines the engines concurrently, and returns each one's replies to the probe.

        An engine that has passed the grammar check is not checked again, because every turn that it
        samples is audited anyway.
        """
        self._grammar_checked -= {
            health.engine for _, health in engines if health.restarted or health.problem
        }
        examinations = []
        for engine, health in engines:
            is_due = self._check_grammars and health.engine not in self._grammar_checked
            examinations.append(examine(engine, health, probe, check_grammars=is_due))
        replies = await asyncio.gather(*examinations)
        self._grammar_checked |= {
            health.engine
            for _, health in engines
            if health.probe and health.status and not health.status.ignores_grammars
        }
        return replies

    def examine(self, reports: Sequence[EngineReport], traffic: Traffic, *, probes: bool) -> None:
        """Gathers the evidence on the engines of a sync that has just ended."""
        engines = [self._evidence(report, traffic) for report in reports]
        fleet, schedule = [health for _, health in engines], self.schedule
        self._latest = list(zip(reports, fleet, strict=True))
        schedule.observe(traffic)
        if not probes or self.unpredicted() or self.probe_alarms():  # an alarm must be renewed
            schedule.call_for_one()
        self._has_probed = schedule.is_due(fleet)
        if not self._has_probed:
            self._waiting_replies = run_sync(self._examine(engines, None))
            self._has_probed = schedule.has_strangers(fleet)
        if self._has_probed:
            started, probe = time.perf_counter(), self._probe if probes else None
            self._waiting_replies = run_sync(self._examine(engines, probe))
            if probe:
                schedule.record(fleet, time.perf_counter() - started)

    def unpredicted(self) -> list[tuple[Sequence[Sequence[int]], list[list[int]]]]:
        """Returns the probe's prompts with each distinct set of replies. Most engines agree."""
        distinct = {str(replies): replies for replies in self._waiting_replies if replies}
        return [(self._probe.token_prompts, one) for one in distinct.values() if self._probe]

    @property
    def can_defer(self) -> bool:
        """Whether nothing seems wrong, so that the probe's prediction can wait."""
        is_calibrated = bool(self._tolerance and self.unpredicted())
        return is_calibrated and all(alarm.name in ADVICE for alarm in self.alarms())

    def settle(self, expected: Sequence[AcceptCounts]) -> None:
        """Takes the counts that the trainer predicts for `unpredicted`, or none if it cannot."""
        fleet = [health for _, health in self._latest]
        if expected:
            known = dict(zip((str(one) for _, one in self.unpredicted()), expected, strict=True))
            for health, replies in zip(fleet, self._waiting_replies, strict=True):
                health.expected = known.get(str(replies))
            self._tolerance = self._tolerance or calibrated_tolerance(fleet)
        self._waiting_replies = []
        if self._has_probed:
            self._judged = {health.engine: health for health in fleet}

    def alarms(self) -> list[Alarm]:
        return diagnose([health for _, health in self._latest], self._tolerance or MIN_TOLERANCE)

    def probe_alarms(self) -> list[Alarm]:
        return probe_alarms(list(self._judged.values()), self._tolerance or MIN_TOLERANCE)

    def handshakes(self) -> list[Handshake]:
        """Returns the handshakes of the last check."""
        return [health.handshake for _, health in self._latest if health.handshake]

    async def new_handshakes(self) -> list[Handshake]:
        """Asks the engines that served at the last check, and returns the answers that come."""
        urls = [r.url for r, h in self._latest if r.serving and r.has_digests and h.status]
        asked = (self._client_for(url).handshake() for url in urls)
        replies = await asyncio.gather(*asked, return_exceptions=True)
        return [reply for reply in replies if isinstance(reply, Handshake)]

    def precision(self, *, trainer_is_float32: bool) -> Precision:
        """Returns the coarser of the trainer's and the engines' number formats."""
        fleet = [health for _, health in self._latest]
        if any(h.unverifiable for h in fleet) or any(h.served.fp8_block for h in self.handshakes()):
            return Precision.QUANTISED
        is_exact = trainer_is_float32 and all(info.is_float32 for info in self._infos)
        return Precision.FLOAT32 if is_exact else Precision.SIXTEEN_BITS

    def engine_metrics(self, traffic: Traffic, draft_steps: int) -> dict[str, Metrics]:
        """Returns each engine's metrics, by URL."""

        def length(counts: AcceptCounts | None) -> float | None:
            return counts.accept_length if counts else None

        judged = [
            (report, self._judged.get(report.url, new) if report.serving else new)
            for report, new in self._latest
        ]
        return {
            report.url: {
                **accept_metrics(traffic.counts.get(report.url, AcceptCounts()), draft_steps),
                "spec/probe_accept_length": length(health.probe),
                "spec/expected_accept_length": length(health.expected),
                **traffic.verdict_metrics([report]),
                "sync/pause_s": report.pause_s if report.serving else None,
            }
            for report, health in judged
        }

    def metrics(self, traffic: Traffic, draft_steps: int) -> Metrics:
        """Returns the `spec/` and `sync/` metrics of all engines together."""
        reports = [report for report, _ in self._latest]
        serving = {report.url for report in reports if report.serving}
        judged = [health for url, health in self._judged.items() if url in serving]
        probes = AcceptCounts.total(health.probe for health in judged if health.probe)
        expected = AcceptCounts.total(health.expected for health in judged if health.expected)
        return {
            **fleet_accept_metrics(traffic.counts, draft_steps),
            "spec/probe_accept_length": probes.accept_length,
            "spec/expected_accept_length": expected.accept_length,
            "spec/probe_lag": self.schedule.lag if probes.accept_length else None,
            **traffic.verdict_metrics(reports),
            "sync/pause_s": max(report.pause_s for report in reports),
            "sync/sent_bytes": max(report.sent_bytes for report in reports),
        }
