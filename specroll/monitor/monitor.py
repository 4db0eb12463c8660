"""Monitors a run: checks the engines after each sync, raises alarms and logs metrics."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from rollout.metrics import Metrics, accept_metrics, fleet_accept_metrics, measured_only
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.probe import Probe
from sglang_bridge.protocol import Handshake
from specroll.asyncio_utils import run_sync
from specroll.config import MonitorSettings
from specroll.console import note
from specroll.errors import HealthError
from specroll.monitor.alarms import ADVICE, FLEET, Alarm, AlarmLog, tolerating
from specroll.monitor.collect import Expect, add_expectations, examine
from specroll.monitor.diagnose import (
    MIN_TOLERANCE,
    EngineHealth,
    calibrated_tolerance,
    diagnose,
    policy_is_not_finite,
    probe_alarms,
)
from specroll.monitor.episodes import EpisodeRow
from specroll.monitor.logger import CAPTURED_KEY, RunLogger
from specroll.monitor.policy import Precision
from specroll.monitor.trends import RuleWatch, SpeedupWatch, TrafficWatch
from weight_sync import EngineReport, Verdict

_FAILING_DEADLINE_S = 5.0


@dataclass
class Traffic:
    """What the engines did in an iteration's rollouts."""

    counts: Mapping[str, AcceptCounts] = field(default_factory=dict)
    concurrency: int = 0
    """The number of requests that each engine was given at once."""
    grammar_failures: Mapping[str, str] = field(default_factory=dict)
    """The error, by URL, of each engine that sampled outside a grammar."""
    judges_draft: bool = True
    """False if a low accept length would not be the draft's fault, or would be no news."""
    target_is_suspect: bool = False
    """Whether the engines' target is, or seems to be, not the trainer's. None is verified then."""
    rollout_s: float = 0.0
    policy_is_suspect: bool = False
    """Whether the policy may have diverged. The probe is then not run, since it says nothing."""
    pushes_target: bool = True
    """False under slime, where a sync's verdict on the target is only that engines agree."""
    matched_targets: Collection[str] | None = None
    """There, the engines whose target a comparison has just found to be the trainer's."""

    def verdict_metrics(self, reports: Sequence[EngineReport]) -> Metrics:
        """Counts the verified engines, which takes a comparison with the trainer's target."""
        trusted = [] if self.target_is_suspect else reports
        sound = {report.url for report in trusted if report.verdict is Verdict.VERIFIED}
        if self.pushes_target:
            return {"sync/verified_engines": len(sound)}
        matched = self.matched_targets
        return {
            "sync/agreeing_engines": len(sound),
            "sync/verified_engines": None if matched is None else len(sound.intersection(matched)),
        }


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
        self._grammar_checked: set[str] = set()
        self._alarm_log = AlarmLog()
        self._traffic = TrafficWatch()
        self._speedup = SpeedupWatch()
        self._rules = RuleWatch()
        self._latest: list[tuple[EngineReport, EngineHealth]] = []
        self._judged: dict[str, EngineHealth] = {}
        """By engine, the last probe that is not waiting for its prediction."""
        self._waiting_replies: list[list[list[int]]] = []
        self._alarms: list[Alarm] = []
        self._new_alarm_count = 0
        self._unrepaired: list[Alarm] = []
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
        prompt_limits = [
            health.status.info.max_tokens - settings.probe_tokens
            for _, health in self._latest
            if health.status
        ]
        context = min([settings.probe_context, *prompt_limits])
        tails = [prompt[-context:] for prompt in prompts[: settings.probe_prompts]]
        if not self._is_probe_frozen:
            self._probe = Probe(tails, settings.probe_tokens, grammar)
            self._is_probe_frozen = not provisional

    @property
    def frozen_probe(self) -> Probe | None:
        return self._probe if self._is_probe_frozen else None

    def restore_probe(self, probe: Probe | None) -> None:
        """Restores the probe that a checkpoint saved."""
        self._probe, self._is_probe_frozen = probe, probe is not None

    @property
    def draft_tokens(self) -> int:
        """The most tokens in any engine's verify step, including the one that is not drafted."""
        infos = (health.status.info for _, health in self._latest if health.status)
        return max((info.speculative_num_draft_tokens or 1 for info in infos), default=1)

    @property
    def draft_steps(self) -> int:
        """The most draft steps that any engine is configured for."""
        infos = (health.status.info for _, health in self._latest if health.status)
        return max((info.speculative_num_steps or 0 for info in infos), default=0)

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
            should_have_draft=self._has_eagle3,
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
        replies = await asyncio.gather(
            *(
                examine(
                    engine,
                    health,
                    probe,
                    check_grammars=self._check_grammars
                    and health.engine not in self._grammar_checked,
                )
                for engine, health in engines
            )
        )
        self._grammar_checked |= {
            health.engine
            for _, health in engines
            if health.probe and health.status and not health.status.ignores_grammars
        }
        return replies

    def announce(self, alarms: Sequence[Alarm]) -> None:
        """Counts `alarms` in this iteration, and logs those that are new or repaired."""
        news = self._alarm_log.new_alarms(alarms)
        for alarm in alarms:
            if alarm in news or alarm.repaired:
                self._logger.event(self._step(), alarm, alarm in news)
        self._alarms += alarms
        self._new_alarm_count += len(news)
        self._unrepaired += [a for a in alarms if not (a.repaired or a.name in ADVICE)]

    def tolerating(self, what: str) -> AbstractContextManager[None]:
        """Turns an error in a block that only computes or logs `what` into an alarm."""
        return tolerating(what, lambda alarm: self.announce([alarm]))

    def check(
        self,
        reports: Sequence[EngineReport],
        traffic: Traffic | None = None,
        *,
        may_defer: bool = False,
    ) -> None:
        """Probes the engines and logs alarms, from the reports of a sync that has just ended.

        The sync has already repaired what it could. With `may_defer`, and if nothing seems wrong,
        the trainer's prediction of the probe is left to `finish_check`.
        """
        if not reports:
            return
        engines = [self._evidence(report, traffic or Traffic()) for report in reports]
        fleet = [health for _, health in engines]
        probe = None if traffic and traffic.policy_is_suspect else self._probe
        replies = run_sync(self._examine(engines, probe))
        self._latest, self._waiting_replies = list(zip(reports, fleet, strict=True)), replies
        if not (may_defer and self._tolerance) or any(
            alarm.name not in ADVICE for alarm in diagnose(fleet, self._tolerance)
        ):
            self._predict_probe()
        self.announce(diagnose(fleet, self._tolerance or MIN_TOLERANCE))

    def _predict_probe(self) -> None:
        fleet = [health for _, health in self._latest]
        replies, self._waiting_replies = self._waiting_replies, []
        if self._probe and self._expect and any(replies):
            add_expectations(fleet, self._probe, replies, self._expect)
            self._tolerance = self._tolerance or calibrated_tolerance(fleet)
        self._judged = {health.engine: health for health in fleet}

    def finish_check(self) -> None:
        """Judges the probe that `check` deferred. Policy and draft must not have changed since."""
        if self._waiting_replies:
            self._predict_probe()
            fleet = list(self._judged.values())
            self.announce(probe_alarms(fleet, self._tolerance or MIN_TOLERANCE))

    def enforce(self) -> None:
        """Raises `HealthError` for an unrepaired alarm since the last call, if the run is to stop.

        The setting `monitor.on_alarm` decides that. Alarms that are only advice never stop a run.
        """
        unrepaired, self._unrepaired = self._unrepaired, []
        if unrepaired and self._settings.on_alarm == "stop":
            raise HealthError(f"{unrepaired[0]} The run stops, because monitor.on_alarm is `stop`.")

    def _engine_metrics(self, traffic: Traffic, draft_steps: int) -> dict[str, Metrics]:
        def length(counts: AcceptCounts | None) -> float | None:
            return counts.accept_length if counts else None

        judged = [(report, self._judged.get(report.url, new)) for report, new in self._latest]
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

    def _handshakes(self) -> list[Handshake]:
        plugins = (health.status.plugin for _, health in self._latest if health.status)
        return [plugin for plugin in plugins if isinstance(plugin, Handshake)]

    def restart_speedup(self) -> None:
        """Restarts the speed-up estimate, since decoding up to the last check had another draft."""
        self._speedup = SpeedupWatch(since=self._handshakes())

    @contextmanager
    def ignoring_traffic(self) -> Iterator[None]:
        """Keeps what the engines decode in the block out of the speed-up estimate."""
        timed = [
            r.url for r, health in self._latest if r.serving and r.has_digests and health.status
        ]

        async def handshakes() -> list[Handshake]:
            asked = (self._client_for(url).handshake() for url in timed)
            replies = await asyncio.gather(*asked, return_exceptions=True)
            return [reply for reply in replies if isinstance(reply, Handshake)]

        before = run_sync(handshakes())
        yield
        self._speedup.skip(before, run_sync(handshakes()))

    def precision(self, *, trainer_is_float32: bool) -> Precision:
        """Returns the coarser of the trainer's and the engines' number formats."""
        fleet = [health for _, health in self._latest]
        if any(h.unverifiable for h in fleet) or any(
            h.served.fp8_block for h in self._handshakes()
        ):
            return Precision.QUANTISED
        dtypes = {health.status.info.dtype for health in fleet if health.status}
        is_exact = trainer_is_float32 and dtypes <= {"float32", "float"}
        return Precision.FLOAT32 if is_exact else Precision.SIXTEEN_BITS

    def _health_metrics(self) -> Metrics:
        standing = {(alarm.name, alarm.engine) for alarm in self._alarms if not alarm.repaired}
        return {
            "health/alarms": self._new_alarm_count,
            "health/open_alarms": len(standing),
            "health/repairs": sum(alarm.repaired for alarm in self._alarms),
        }

    def _summarise(
        self, traffic: Traffic, draft_steps: int, per_engine: Iterable[Metrics]
    ) -> Metrics:
        """Checks the trends, and returns the `spec/`, `sync/` and per-engine metrics."""
        faulty = {alarm.engine for alarm in self._alarms if alarm.name not in ADVICE}
        healthy = (counts for url, counts in traffic.counts.items() if url not in faulty)
        reports = [report for report, _ in self._latest]
        fleet = [health for _, health in self._latest]
        steps_vary = any(
            health.status.info.speculative_adaptive for health in fleet if health.status
        )
        speedup, alarms = self._speedup.observe(self._handshakes(), traffic.rollout_s)
        if traffic.judges_draft:
            # A sick policy says nothing about the draft, whose alarms then neither begin nor end.
            is_sound = not traffic.policy_is_suspect
            live = AcceptCounts.total(healthy if is_sound else ())
            is_verified = any(health.draft_is_verified for health in fleet)
            trend = self._traffic.observe(live, steps_vary=steps_vary, is_verified=is_verified)
            self.announce([a for a in trend + alarms if is_sound or self._alarm_log.has_seen(a)])
        judged = self._judged.values()
        probes = AcceptCounts.total(health.probe for health in judged if health.probe)
        expected = AcceptCounts.total(health.expected for health in judged if health.expected)
        return {
            **fleet_accept_metrics(traffic.counts, draft_steps),
            "spec/estimated_speedup": speedup,
            "spec/probe_accept_length": probes.accept_length,
            "spec/expected_accept_length": expected.accept_length,
            **traffic.verdict_metrics(reports),
            "sync/pause_s": max(report.pause_s for report in reports),
            "sync/sent_bytes": max(report.sent_bytes for report in reports),
            **{
                f"engine/{n}/{key}": v
                for n, metrics in enumerate(per_engine)
                for key, v in metrics.items()
            },
        }

    def finish_step(
        self,
        traffic: Traffic,
        draft_steps: int,
        measured: Metrics,
        episodes: Iterable[EpisodeRow],
        extra: Mapping[str, float] | None = None,
    ) -> dict[str, float]:
        """Logs an iteration's row of metrics and returns it. Call `enforce` afterwards.

        `measured` holds the caller's own metrics. `extra` holds the user's, which replace none.
        """
        uses_rejection = any(engine.rejection_sampling for engine in self._handshakes())
        with self.tolerating("the advice on rejection sampling"):
            if advice := self._rules.observe(measured, uses_rejection=uses_rejection):
                note(advice)
        if measured.get(CAPTURED_KEY) == 0:
            evidence = "the trainer kept the hidden states of no sampled token"
            self.announce([Alarm("nothing-captured", FLEET, evidence)])
        summary: Metrics = {}
        engines: dict[str, Metrics] = {}
        with self.tolerating("the engines' metrics"):
            engines = self._engine_metrics(traffic, draft_steps)
            summary = self._summarise(traffic, draft_steps, engines.values())
        row = measured_only(summary | self._health_metrics() | measured)
        row |= {key: value for key, value in (extra or {}).items() if key not in row}
        self._logger.iteration(row, engines, episodes, lambda alarm: self.announce([alarm]))
        self._alarm_log.end_iteration()
        self._alarms, self._new_alarm_count = [], 0
        return row
