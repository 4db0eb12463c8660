"""Logs a run's metrics and alarms: first to its folder, then to wandb and the terminal."""

import math
from collections.abc import Iterable, Mapping

from rollout.metrics import Metrics
from specroll.console import note
from specroll.monitor.alarms import Alarm, tolerating
from specroll.monitor.episodes import EpisodeRow, varied
from specroll.monitor.wandb import WandbLogger
from specroll.storage.run_dir import RunFolder


class RunLogger:
    """Writes alarms and each iteration's metrics to the run folder and to wandb.

    With `host_logs_rows`, the host framework (slime) sends each row to wandb with its own metrics.
    """

    def __init__(
        self, run: RunFolder | None, tracker: WandbLogger, *, host_logs_rows: bool = False
    ) -> None:
        self._run = run
        self._tracker = tracker
        self._host_logs_rows = host_logs_rows

    def event(self, step: int, alarm: Alarm, is_new: bool) -> None:
        """Writes an alarm to the run folder. A new one also goes to the terminal and to wandb."""
        with tolerating("events.jsonl", self._tell):
            if self._run:
                self._run.log_event({"step": step, **alarm.as_record(), "repeat": not is_new})
        if is_new:
            self._tell(alarm)

    def _tell(self, alarm: Alarm) -> None:
        note(f"Alarm: {alarm}")
        self._tracker.alert(alarm)

    def iteration(
        self,
        row: Mapping[str, float],
        engines: Mapping[str, Metrics],
        episodes: Iterable[EpisodeRow],
    ) -> list[Alarm]:
        """Logs an iteration's metrics, with tables of its engines and of a few episodes.

        It returns an alarm for each part that could not be written.
        """
        failures: list[Alarm] = []
        with tolerating("metrics.jsonl", failures.append):
            if self._run:
                self._run.log_metrics({k: v if math.isfinite(v) else None for k, v in row.items()})
        tables = {"tables/engines": [{"engine": url, **one} for url, one in engines.items()]}
        with tolerating("the table of episodes", failures.append):
            tables["tables/episodes"] = [one.as_columns() for one in varied(list(episodes))]
        self._tracker.log(row, tables, axes_only=self._host_logs_rows)
        return failures
