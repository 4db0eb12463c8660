"""Monitors a run: owns its watches and their order, raises alarms and logs metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from rollout.metrics import STEP_KEY, Metrics, measured_only
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Handshake
from specroll.asyncio_utils import run_sync
from specroll.config.settings import MonitorSettings
from specroll.console import note
from specroll.errors import HealthError
from specroll.monitor.alarms import ADVICE, FLEET, Alarm, AlarmLog, tolerating
from specroll.monitor.collapse import COLLAPSED_KEY, RewardWatch
from specroll.monitor.episodes import EpisodeRow
from specroll.monitor.failures import FailureWatch
from specroll.monitor.fleet import FleetCheck
from specroll.monitor.ledger import Ledger
from specroll.monitor.logger import RunLogger
from specroll.monitor.policy import DIVERGED_KEY, GAP_KEY, DivergedError, PolicyReading, PolicyWatch
from specroll.monitor.sampling import BIAS_KEY, SamplingWatch
from specroll.monitor.traffic import Traffic
from specroll.monitor.trends import RuleWatch, SpeedupWatch, TrafficWatch
from specroll.trainer.draft_learner import CAPTURED_KEY
from specroll.trainer.sampling_bias import Tally
from weight_sync import EngineReport


class RowWatch(Protocol):
    """Judges a run by its metrics alone."""

    def observe(self, row: Mapping[str, float]) -> list[Alarm]:
        """Takes an iteration's metrics, and returns an alarm for as long as it holds."""


class Monitor:
    """Checks the engines and the policy, raises alarms, and logs each iteration's metrics.

    A loop calls `after_training` and `judge_sampling` with the trainer's numbers, `examine_engines`
    and `judge_engines` whenever it has synced the engines, and `end_step` once an iteration.
    """

    def __init__(
        self,
        settings: MonitorSettings,
        client_for: Callable[[str], EngineClient],
        logger: RunLogger,
        *,
        check_grammars: bool,
        algorithm: str | None,
    ) -> None:
        self._settings = settings
        self._logger = logger
        self.step = 0
        """The iteration under which alarms are logged, which the loop sets."""
        self.fleet = FleetCheck(
            settings, client_for, check_grammars=check_grammars, algorithm=algorithm
        )
        self.policy = PolicyWatch(settings.max_logprob_gap)
        self.rewards = RewardWatch()
        self._row_watches: list[RowWatch] = [self.rewards, FailureWatch()]
        self._traffic = TrafficWatch()
        self._speedup = SpeedupWatch()
        self.ledger = Ledger()
        self._rules = RuleWatch()
        self._alarm_log = AlarmLog()
        self._alarms: list[Alarm] = []
        self._new_alarm_count = 0
        self._unrepaired: list[Alarm] = []
        self._sampling = SamplingWatch()
        self._trainers: Metrics = {}
        self._last_samples_were_wrong = False

    @property
    def policy_is_sound(self) -> bool:
        """Whether its numbers are finite, and its last step was not taken on wrong samples."""
        return not (self.policy.is_suspect or self._last_samples_were_wrong)

    def announce(self, alarms: Sequence[Alarm]) -> None:
        """Counts `alarms` in this iteration, and logs those that are new or repaired."""
        news = self._alarm_log.new_alarms(alarms)
        for alarm in alarms:
            if alarm in news or alarm.repaired:
                self._logger.event(self.step, alarm, alarm in news)
        self._alarms += alarms
        self._new_alarm_count += len(news)
        self._unrepaired += [a for a in alarms if not (a.repaired or a.name in ADVICE)]

    def tolerating(self, what: str) -> AbstractContextManager[None]:
        """Turns an error in a block that only computes or logs `what` into an alarm."""
        return tolerating(what, lambda alarm: self.announce([alarm]))

    def after_training(self, reading: PolicyReading) -> None:
        """Judges the numbers of one iteration's training."""
        precision = self.fleet.precision(trainer_is_float32=reading.is_float32)
        self.announce(self.policy.observe(reading.gap, reading.grad_norm, precision))
        self._trainers[GAP_KEY] = reading.gap

    def judge_sampling(self, tally: Tally, settings_are_known: bool = True) -> None:
        """Judges an iteration's tokens. Unknown settings may explain a bias, which only warns."""
        self.announce(self._sampling.observe(tally, settings_are_known))
        self._trainers[BIAS_KEY] = tally.standard_errors

    def examine_engines(self, reports: Sequence[EngineReport], traffic: Traffic | None) -> None:
        """Examines the engines, from the reports of a sync that has repaired what it could."""
        probes = not (traffic and self.policy.is_suspect)  # or else the probe says nothing
        self.fleet.examine(reports, traffic or Traffic(), probes=probes)
        self.policy.is_not_finite_on_engines = self.fleet.policy_is_not_finite

    def judge_engines(self, expected: Sequence[AcceptCounts] | None = ()) -> None:
        """Raises the alarms of that examination.

        `expected` is what a trainer predicts for `fleet.unpredicted`. None leaves it to
        `judge_probe`.
        """
        if expected is not None:
            self.fleet.settle(expected)
        self.announce(self.fleet.alarms())

    def judge_probe(self, expected: Sequence[AcceptCounts]) -> None:
        self.fleet.settle(expected)
        self.announce(self.fleet.probe_alarms())

    def enforce(self) -> None:
        """Raises `HealthError` if an alarm since the last call is to stop the run.

        By default those that mean wrong samples do. Advice and repaired faults never do.
        """
        unrepaired, self._unrepaired = self._unrepaired, []
        wrong = [alarm for alarm in unrepaired if alarm.means_wrong_samples]
        on_alarm = self._settings.on_alarm
        if on_alarm == "warn" or not unrepaired:
            return
        if wrong and self.policy.has_diverged:
            raise DivergedError(f"The policy has diverged, so the run stops. {wrong[0]}")
        if on_alarm == "stop":
            first = (wrong or unrepaired)[0]
            raise HealthError(f"{first} The run stops, because monitor.on_alarm is `stop`.")
        if wrong:
            raise HealthError(
                f"{wrong[0]} The run stops, because it would train on wrong samples. To go on all "
                "the same, set monitor.on_alarm to `warn`."
            )

    def restart_speedup(self) -> None:
        """Restarts the speed-up estimate, since decoding up to the last check had another draft."""
        self._speedup = SpeedupWatch(since=self.fleet.handshakes())

    @contextmanager
    def ignoring_traffic(self) -> Iterator[None]:
        """Keeps what the engines decode in the block out of the speed-up estimate."""
        before = run_sync(self.fleet.new_handshakes())
        yield
        self.ignore_traffic_since(before)

    def ignore_traffic_since(self, before: Sequence[Handshake]) -> None:
        self._speedup.skip(before, run_sync(self.fleet.new_handshakes()))

    def _watch_row(self, row: Mapping[str, float]) -> None:
        """Shows the watches specroll's own metrics but the engines', before the draft is judged."""
        for watch in self._row_watches:
            with self.tolerating(type(watch).__name__):
                self.announce(watch.observe(row))
        rules = [engine.draft.rule for engine in self.fleet.handshakes() if engine.draft]
        with self.tolerating("the advice on the rule of acceptance"):
            advice = self._rules.observe(row, rules[0]) if rules else None
            if advice:
                note(advice)
        if row.get(CAPTURED_KEY) == 0:
            evidence = "the trainer kept the hidden states of no sampled token"
            self.announce([Alarm("nothing-captured", FLEET, evidence)])

    def _watch_draft(self, traffic: Traffic, step: float) -> Metrics:
        """Checks the trends of accept length and speed-up, and returns what the draft gained."""
        engines = traffic.engines or self.fleet.handshakes()
        speedup, saved_s, alarms = self._speedup.observe(engines, traffic.rollout_s)
        if traffic.judges_draft:
            faulty = {alarm.engine for alarm in self._alarms if alarm.name not in ADVICE}
            healthy = (counts for url, counts in traffic.counts.items() if url not in faulty)
            # A sick policy says nothing about the draft, whose alarms then neither begin nor end.
            is_sound = not self.policy.is_suspect and self.rewards.low_since is None
            trend = self._traffic.observe(
                AcceptCounts.total(healthy if is_sound else ()),
                steps_vary=self.fleet.steps_vary,
                is_verified=self.fleet.draft_is_verified,
            )
            self.announce([a for a in trend + alarms if is_sound or self._alarm_log.has_seen(a)])
        if saved_s is None:
            return {}
        balance = self.ledger.add(step, saved_s, traffic.overhead_s, engines)
        return balance | {"spec/estimated_speedup": speedup}

    def _health_metrics(self) -> Metrics:
        standing = {(alarm.name, alarm.engine) for alarm in self._alarms if not alarm.repaired}
        return {
            "health/alarms": self._new_alarm_count,
            "health/open_alarms": len(standing),
            "health/repairs": sum(alarm.repaired for alarm in self._alarms),
            DIVERGED_KEY: 1 if self.policy.has_diverged else None,
            COLLAPSED_KEY: 1 if self.rewards.alarms else None,
        }

    def end_step(
        self,
        traffic: Traffic,
        draft_steps: int,
        measured: Metrics,
        episodes: Iterable[EpisodeRow],
        extra: Mapping[str, float] | None = None,
    ) -> dict[str, float]:
        """Judges an iteration, logs its row of metrics and returns it. Call `enforce` afterwards.

        `measured` holds the caller's own metrics. `extra` holds the user's, which replace none.
        """
        own = measured_only(self._trainers | measured)
        self._watch_row(own)
        summary: Metrics = {}
        engines: dict[str, Metrics] = {}
        with self.tolerating("the engines' metrics"):
            engines = self.fleet.engine_metrics(traffic, draft_steps)
            summary = self._watch_draft(traffic, own[STEP_KEY])
            summary |= self.fleet.metrics(traffic, draft_steps)
            for number, metrics in enumerate(engines.values()):
                summary |= {f"engine/{number}/{key}": value for key, value in metrics.items()}
        row = measured_only(summary | self._health_metrics()) | own
        row |= {key: value for key, value in (extra or {}).items() if key not in row}
        self.announce(self._logger.iteration(row, engines, episodes))
        self._alarm_log.end_iteration()
        self.fleet.schedule.lag += 1
        has_wrong_samples = any(alarm.means_wrong_samples for alarm in self._alarms)
        self._last_samples_were_wrong = has_wrong_samples or self.policy.gross_gaps > 0
        self._alarms, self._new_alarm_count, self._trainers = [], 0, {}
        return row
