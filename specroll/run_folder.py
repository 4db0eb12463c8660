"""The files of one run."""

import json
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rollout import Trajectory
from specroll.config import Section
from specroll.errors import ConfigError


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ConfigError(f"{path} is in use, and is never overwritten. Choose a new folder.")


class RunFolder:
    def __init__(self, path: str | Path | None, config: Section) -> None:
        self.path = Path(path or time.strftime("runs/%Y%m%d-%H%M%S")).resolve()
        self.logs = self.path / "logs"
        self.draft = self.path / "draft"
        check_unused(self.path)
        try:
            self.logs.mkdir(parents=True)  # of two runs that race for one folder, one fails here
        except OSError as error:
            raise ConfigError(f"Cannot make {self.path}: {error.strerror}.") from None
        (self.path / "trajectories").mkdir()
        (self.path / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
        (self.path / "events.jsonl").touch()

    def _append(self, name: str, lines: Iterable[str]) -> None:
        with (self.path / name).open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def log_metrics(self, metrics: Mapping[str, float | None]) -> None:
        self._append("metrics.jsonl", [json.dumps(metrics)])

    def log_event(self, event: Mapping[str, Any]) -> None:
        self._append("events.jsonl", [json.dumps(event)])

    def log_trajectories(self, step: int, episodes: Iterable[Trajectory]) -> None:
        self._append(f"trajectories/{step:06d}.jsonl", (episode.to_json() for episode in episodes))
