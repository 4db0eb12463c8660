"""Logs a run's metrics and alarms: first to its folder, then to wandb and the terminal."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from draft.training.online import UpdateResult
from rollout import Trajectory
from rollout.metrics import Metrics
from specroll.console import note
from specroll.monitor.alarms import Alarm
from specroll.monitor.trends import GREEDY_KEY, REJECTION_KEY
from specroll.monitor.wandb import WandbLogger
from specroll.storage.run_dir import RunFolder


@dataclass(frozen=True)
class EpisodeRow:
    """An episode as a row of wandb's table."""

    prompt: str
    response: str
    label: str
    status: str
    reward: float | None

    @classmethod
    def of(cls, episode: Trajectory) -> "EpisodeRow":
        prompt = episode.prompt.messages[-1]["content"]
        return cls(
            prompt, episode.response, str(episode.label), episode.status.value, episode.reward
        )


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
        if self._run:
            self._run.log_event({"step": step, **alarm.as_record(), "repeat": not is_new})
        if is_new:
            note(f"Alarm: {alarm}")
            self._tracker.alert(alarm)

    def iteration(
        self,
        row: Mapping[str, float],
        engines: Mapping[str, Metrics],
        episodes: Sequence[EpisodeRow],
    ) -> None:
        """Logs an iteration's metrics, with tables of its engines and of a few episodes."""
        if self._run:
            self._run.log_metrics({k: v if math.isfinite(v) else None for k, v in row.items()})
        ranked = sorted(episodes, key=lambda episode: episode.reward or 0.0)
        # Show the worst episode, the best, and two between them.
        places = sorted({(len(ranked) - 1) * n // 3 for n in range(4) if ranked})
        tables = {
            "tables/engines": [{"engine": url, **metrics} for url, metrics in engines.items()],
            "tables/episodes": [asdict(ranked[place]) for place in places],
        }
        self._tracker.log(row, tables, axes_only=self._host_logs_rows)


def draft_update_metrics(result: UpdateResult, coverage: float | None, lag: int | None) -> Metrics:
    """Returns the `draft/` metrics of an online update, and warns if it dropped anything."""
    if result.dropped:
        note(f"{result.dropped} draft updates or sequences were not finite, and were dropped.")
    return {
        "draft/loss": result.loss,
        GREEDY_KEY: result.greedy_accept_length,
        REJECTION_KEY: result.rejection_accept_length,
        "draft/lag": lag,
        "draft/vocab_coverage": coverage,
        "draft/updates": result.updates,
        "draft/dropped": result.dropped,
        "draft/remapped_tokens": result.remapped_tokens,
        "draft/train_s": result.seconds,
    }
