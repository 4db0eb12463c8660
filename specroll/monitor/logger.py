"""Where a run's metrics and alarms go: its folder first, and then wandb and the terminal."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from draft.training.online import UpdateResult
from rollout import Trajectory
from rollout.metrics import Metrics
from specroll.console import note
from specroll.monitor.alarms import Alarm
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
    """With `host_logs_rows`, another framework sends each row to wandb along with its own."""

    def __init__(
        self, run: RunFolder | None, tracker: WandbLogger, *, host_logs_rows: bool = False
    ) -> None:
        self._run = run
        self._tracker = tracker
        self._host_logs_rows = host_logs_rows

    def event(self, step: int, alarm: Alarm, is_news: bool) -> None:
        if self._run:
            self._run.log_event({"step": step, **alarm.as_record(), "repeat": not is_news})
        if is_news:
            note(f"Alarm: {alarm}")
            self._tracker.alert(alarm)

    def iteration(
        self,
        row: Mapping[str, float],
        engines: Mapping[str, Metrics],
        episodes: Sequence[EpisodeRow],
    ) -> None:
        if self._run:
            self._run.log_metrics({k: v if math.isfinite(v) else None for k, v in row.items()})
        ranked = sorted(episodes, key=lambda episode: episode.reward or 0.0)
        # The worst, the best, and two between them.
        places = sorted({(len(ranked) - 1) * n // 3 for n in range(4) if ranked})
        tables = {
            "tables/engines": [{"engine": url, **metrics} for url, metrics in engines.items()],
            "tables/episodes": [asdict(ranked[place]) for place in places],
        }
        self._tracker.log(row, tables, axes_only=self._host_logs_rows)


def draft_update_metrics(done: UpdateResult, coverage: float | None, lag: int | None) -> Metrics:
    if done.dropped:
        note(f"{done.dropped} draft updates or sequences were not finite, and were dropped.")
    return {
        "draft/loss": done.loss,
        "draft/lag": lag,
        "draft/vocab_coverage": coverage,
        "draft/updates": done.updates,
        "draft/dropped": done.dropped,
        "draft/remapped_tokens": done.remapped_tokens,
        "draft/train_s": done.seconds,
    }
