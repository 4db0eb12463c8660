"""Where a run's metrics and alarms go: its folder first, and then wandb and the terminal."""

import math
from collections.abc import Mapping, Sequence

from rollout import Trajectory
from rollout.alarms import Alarm
from rollout.metrics import Metrics
from rollout.tracking import Tracker
from specroll.console import note
from specroll.run_folder import RunFolder

_SAMPLE_COLUMNS = ("prompt", "response", "label", "status", "reward")


class Recorder:
    def __init__(self, run: RunFolder | None, tracker: Tracker) -> None:
        self._run = run
        self._tracker = tracker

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
        episodes: Sequence[Trajectory],
    ) -> None:
        if self._run:
            self._run.log_metrics({k: v if math.isfinite(v) else None for k, v in row.items()})
        ranked = sorted(episodes, key=lambda episode: episode.reward or 0.0)
        # The worst, the best, and two between them.
        chosen = dict.fromkeys(ranked[(len(ranked) - 1) * n // 3] for n in range(4) if ranked)
        texts = (
            (e.prompt.messages[-1]["content"], e.response, str(e.label), str(e.status), e.reward)
            for e in chosen
        )
        tables = {
            "tables/engines": [{"engine": url, **metrics} for url, metrics in engines.items()],
            "tables/episodes": [dict(zip(_SAMPLE_COLUMNS, text, strict=True)) for text in texts],
        }
        self._tracker.log(row, tables)
