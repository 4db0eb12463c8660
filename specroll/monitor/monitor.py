"""A run's health: checks engines after each push, and says what is new."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout.metrics import Metrics, accept_metrics, fleet_accept_metrics
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.probe import Probe
from sglang_bridge.protocol import Handshake
from specroll.asyncio_utils import run_sync
from specroll.config import MonitorSettings
from specroll.errors import HealthError
from specroll.monitor.alarms import ADVICE, Alarm, AlarmLog
from specroll.monitor.collect import Expect, add_expectations, examine
from specroll.monitor.diagnose import MIN_TOLERANCE, EngineHealth, calibrated_tolerance, diagnose
from specroll.monitor.logger import EpisodeRow, RunLogger
from specroll.monitor.trends import SpeedupWatch, TrafficWatch
from weight_sync import EngineReport, Verdict

_FAILING_DEADLINE_S = 5.0


@dataclass
class Traffic:
    """What the engines did in an iteration's rollouts."""

    counts: Mapping[str, AcceptCounts] = field(default_factory=dict)
    concurrency: int = 0
    """Requests at once, on each engine."""
    broken_grammars: Mapping[str, str] = field(default_factory=dict)


class Monitor:
    """Checks engines, raises alarms, and logs each iteration's metrics.

    `step` returns the current iteration, under which alarms are logged.
    """

    def __init__(
        self,
        settings: MonitorSettings,
        client_for: Callable[[str], EngineClient],
        logger: RunLogger,
        step: Callable[[], int],
        *,
        expect: Expect | None,
        check_grammars: bool,
        has_eagle3: bool = True,
    ) -> None:
        self._settings = settings
        self._client_for = client_for
        self._has_eagle3 = has_eagle3
        self._is_probe_frozen = False
        self._logger = logger
        self._step = step
        self._expect = expect
        self._check_grammars = check_grammars
        self._probe: Probe | None = None
        self._tolerance: float | None = None
        self._obeying: set[str] = set()
        self._log = AlarmLog()
        self._traffic = TrafficWatch()
        self._speedup = SpeedupWatch()
        self._latest: list[tuple[EngineReport, EngineHealth]] = []
        self._alarms: list[Alarm] = []
        self._news = 0
        self._unrepaired: list[Alarm] = []

    def freeze_probe(
        self,
        prompts: Sequence[Sequence[int] | str],
        grammar: Mapping[str, Any],
        *,
        for_now: bool = False,
    ) -> None:
        """The first prompts of a run stay its probe, so that readings can be compared."""
        settings = self._settings
        rooms = [
            health.status.info.max_tokens - settings.probe_tokens
            for _, health in self._latest
            if health.status
        ]
        context = min([settings.probe_context, *rooms])
        tails = [prompt[-context:] for prompt in prompts[: settings.probe_prompts]]
        if not self._is_probe_frozen:
            self._probe = Probe(tails, settings.probe_tokens, grammar)
            self._is_probe_frozen = not for_now

    @property
    def frozen_probe(self) -> Probe | None:
        return self._probe if self._is_probe_frozen else None

    def restore_probe(self, probe: Probe | None) -> None:
        self._probe, self._is_probe_frozen = probe, probe is not None

    @property
    def draft_tokens(self) -> int:
        """Per verify step, the one that is not drafted included."""
        infos = (health.status.info for _, health in self._latest if health.status)
        return max((info.speculative_num_draft_tokens or 1 for info in infos), default=1)

    @property
    def draft_steps(self) -> int:
        infos = (health.status.info for _, health in self._latest if health.status)
        return max((info.speculative_num_steps or 0 for info in infos), default=0)

    def _evidence(
        self, report: EngineReport, traffic: Traffic
    ) -> tuple[EngineClient, EngineHealth]:
        engine = self._client_for(report.url)
        if not report.serving:  # it may hang, but if it answers, its settings can say why it failed
            engine = engine.with_timeout(_FAILING_DEADLINE_S)
        return engine, EngineHealth(
            report.url,
            problem=None if report.serving else report.problem,
            unverifiable=report.problem if report.verdict is Verdict.UNVERIFIABLE else None,
            drifts=report.drifts,
            restarted=report.restarted,
            draft_is_verified=report.serving and report.has_digests,
            should_have_draft=self._has_eagle3,
            concurrency=traffic.concurrency,
            broke_grammar=traffic.broken_grammars.get(report.url),
        )

    async def _examine(
        self, engines: Sequence[tuple[EngineClient, EngineHealth]]
    ) -> list[list[list[int]]]:
        """An engine that has obeyed a grammar is not asked again: each turn's audit watches it."""
        self._obeying -= {
            health.engine for _, health in engines if health.restarted or health.problem
        }
        replies = await asyncio.gather(
            *(
                examine(
                    engine,
                    health,
                    self._probe,
                    check_grammars=self._check_grammars and health.engine not in self._obeying,
                )
                for engine, health in engines
            )
        )
        self._obeying |= {
            s.engine for _, s in engines if s.probe and s.status and not s.status.ignores_grammars
        }
        return replies

    def announce(self, alarms: Sequence[Alarm]) -> None:
        news = self._log.news(alarms)
        for alarm in alarms:
            if alarm in news or alarm.repaired:
                self._logger.event(self._step(), alarm, alarm in news)
        self._alarms += alarms
        self._news += len(news)
        self._unrepaired += [a for a in alarms if not (a.repaired or a.name in ADVICE)]

    def check(self, reports: Sequence[EngineReport], traffic: Traffic | None = None) -> None:
        """After a sync, which has repaired what it could."""
        if not reports:
            return
        engines = [self._evidence(report, traffic or Traffic()) for report in reports]
        fleet = [health for _, health in engines]
        replies = run_sync(self._examine(engines))
        if self._probe and self._expect and any(replies):
            add_expectations(fleet, self._probe, replies, self._expect)
            self._tolerance = self._tolerance or calibrated_tolerance(fleet)
        self._latest = list(zip(reports, fleet, strict=True))
        self.announce(diagnose(fleet, self._tolerance or MIN_TOLERANCE))

    def enforce(self) -> None:
        """Raises if the run is set to stop for an alarm, and one came since the last call."""
        lasting, self._unrepaired = self._unrepaired, []
        if lasting and self._settings.on_alarm == "stop":
            raise HealthError(f"{lasting[0]} The run stops, because monitor.on_alarm is `stop`.")

    def _engine_metrics(self, traffic: Traffic, draft_steps: int) -> dict[str, Metrics]:
        def length(counts: AcceptCounts | None) -> float | None:
            return counts.accept_length if counts else None

        return {
            report.url: {
                **accept_metrics(traffic.counts.get(report.url, AcceptCounts()), draft_steps),
                "spec/probe_accept_length": length(health.probe),
                "spec/expected_accept_length": length(health.expected),
                "sync/verified_engines": int(report.verdict is Verdict.VERIFIED),
                "sync/pause_s": report.pause_s if report.serving else None,
            }
            for report, health in self._latest
        }

    def _handshakes(self) -> list[Handshake]:
        plugins = (health.status.plugin for _, health in self._latest if health.status)
        return [plugin for plugin in plugins if isinstance(plugin, Handshake)]

    def restart_speedup(self) -> None:
        """What engines decoded up to the last check was with another draft, and does not count."""
        self._speedup = SpeedupWatch(since=self._handshakes())

    def _summarise(self, traffic: Traffic, draft_steps: int) -> Metrics:
        """The iteration's `spec/`, `health/` and per-engine metrics."""
        faulty = {alarm.engine for alarm in self._alarms if alarm.name not in ADVICE}
        sound = (counts for url, counts in traffic.counts.items() if url not in faulty)
        reports, fleet = [r for r, _ in self._latest], [health for _, health in self._latest]
        steps_vary = any(
            health.status.info.speculative_adaptive for health in fleet if health.status
        )
        self.announce(self._traffic.observe(AcceptCounts.total(sound), steps_vary=steps_vary))
        speedup, alarms = self._speedup.observe(self._handshakes())
        self.announce(alarms)
        each = self._engine_metrics(traffic, draft_steps).values()
        probes = AcceptCounts.total(health.probe for health in fleet if health.probe)
        expected = AcceptCounts.total(health.expected for health in fleet if health.expected)
        return {
            **fleet_accept_metrics(traffic.counts, draft_steps),
            "spec/estimated_speedup": speedup,
            "spec/probe_accept_length": probes.accept_length,
            "spec/expected_accept_length": expected.accept_length,
            "sync/verified_engines": sum(report.verdict is Verdict.VERIFIED for report in reports),
            "sync/pause_s": max(report.pause_s for report in reports),
            "health/alarms": self._news,
            "health/repairs": sum(alarm.repaired for alarm in self._alarms),
            **{f"engine/{n}/{key}": v for n, own in enumerate(each) for key, v in own.items()},
        }

    def finish_step(
        self,
        traffic: Traffic,
        draft_steps: int,
        measured: Metrics,
        episodes: Sequence[EpisodeRow],
        extra: Mapping[str, float] | None = None,
    ) -> dict[str, float]:
        """Logs an iteration's row of metrics and returns it. Call `enforce` afterwards.

        `measured` holds the caller's own metrics. `extra` holds the user's, which replace none.
        """
        metrics = self._summarise(traffic, draft_steps) | measured
        row = {key: value for key, value in metrics.items() if value is not None}
        row |= {key: value for key, value in (extra or {}).items() if key not in row}
        self._logger.iteration(row, self._engine_metrics(traffic, draft_steps), episodes)
        self._log.end_iteration()
        self._alarms, self._news = [], 0
        return row
