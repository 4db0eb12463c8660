"""Reads what a run has logged, and joins the folders of a slime run's starts."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rollout.metrics import STEP_KEY
from specroll.errors import ConfigError


def records(file: Path, needed: str) -> Iterator[dict[str, Any]]:
    """Yields the objects in a JSONL file, each of which must have a number under key `needed`."""
    if not file.is_file():
        return
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if line.isspace() or not line.endswith("\n"):  # a last line may be half written
                    continue
                record = None
            if not (isinstance(record, dict) and isinstance(record.get(needed), int | float)):
                raise ConfigError(
                    f"{file}, line {number}: not a JSON object with the number `{needed}`. Fix or "
                    "remove the line."
                )
            yield record


def _is_slimes(folder: Path) -> bool:
    config = folder / "config.yaml"
    return config.is_file() and b"\nverify_target_every:" in config.read_bytes()


def slime_starts(parent: Path) -> list[Path]:
    """Returns the folders in `parent` in which slime's hooks have logged, oldest first."""
    return list(filter(_is_slimes, sorted(file.parent for file in parent.glob("*/metrics.jsonl"))))


def starts_of(run: Path) -> list[Path]:
    """Returns a run's folders, oldest first. Under slime, each start has one of its own."""
    if (run / "metrics.jsonl").is_file():
        return [run]
    for parent in (run, run / "runs", run / "specroll" / "runs"):
        if starts := slime_starts(parent):
            return starts
    raise ConfigError(f"{run} has no metrics.jsonl. Give the folder of a run that has a step.")


def history(starts: Iterable[Path]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns the rows and events. A resumed start replaces the iterations that it runs again."""
    rows: list[dict[str, Any]] = []
    events: list[dict[str, Any]] = []
    for folder in starts:
        own = sorted(records(folder / "metrics.jsonl", STEP_KEY), key=lambda row: row[STEP_KEY])
        first = own[0][STEP_KEY] if own else math.inf
        rows = [row for row in rows if row[STEP_KEY] < first] + own
        events = [event for event in events if event["step"] < first]
        events += records(folder / "events.jsonl", "step")
    return rows, events
