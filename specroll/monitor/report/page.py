"""Reads a run folder, which may still be growing, and writes its report."""

import base64
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from specroll.errors import ConfigError
from specroll.monitor.episodes import EpisodeRow, varied
from specroll.monitor.report.plots import STEP, draw_plots
from specroll_core.atomic import atomic_file

_ENGINES_NAMED = 3
_HEADLINES = {
    "spec/accept_length": "accept length",
    "spec/probe_accept_length": "probe",
    "spec/expected_accept_length": "expected",
    "rollout/reward": "reward",
    "tools/valid_call_rate": "valid calls",
    "rollout/tokens_per_s": "tokens/s",
}
_FAILURES = {
    "failed episodes": "(rollout|eval/[^/]+)/failed_episodes",
    "tool errors": "tools/.+/errors",
}


def _records(file: Path, needed: str) -> Iterator[dict[str, Any]]:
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


def _folded(events: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the latest event of each kind, with the steps and engines of all like it."""
    kinds = defaultdict(list)
    for event in events:
        kinds[str(event.get("name")), bool(event.get("repaired"))].append(event)
    folded = []
    for alike in kinds.values():
        engines = list(dict.fromkeys(str(event.get("engine", "")) for event in alike))
        if len(engines) > _ENGINES_NAMED:
            engines[_ENGINES_NAMED:] = [f"{len(engines) - _ENGINES_NAMED} more"]
        summary = {"first": alike[0]["step"], "count": len(alike), "engines": engines}
        folded.append(alike[-1] | summary)
    return folded


def _total(rows: Iterable[dict[str, Any]], form: str) -> float:
    """Adds up the numbers under the keys that match `form`."""
    values = (value for row in rows for key, value in row.items() if re.fullmatch(form, key))
    return sum(value for value in values if isinstance(value, int | float))


def _latest_episodes(folder: Path) -> list[EpisodeRow]:
    latest = max(folder.glob("*.jsonl"), default=folder)
    return varied(list(map(EpisodeRow.of_record, _records(latest, "response_length"))))


def _is_slimes(folder: Path) -> bool:
    config = folder / "config.yaml"
    return config.is_file() and b"\nverify_target_every:" in config.read_bytes()


def _starts(run: Path) -> list[Path]:
    """Returns a run's folders, oldest first. Under slime, each start has one of its own."""
    if (run / "metrics.jsonl").is_file():
        return [run]
    for parent in (run, run / "runs", run / "specroll" / "runs"):
        folders = sorted(file.parent for file in parent.glob("*/metrics.jsonl"))
        if starts := list(filter(_is_slimes, folders)):
            return starts
    raise ConfigError(f"{run} has no metrics.jsonl. Give the folder of a run that has a step.")


def _history(starts: Iterable[Path]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns the rows and events. A resumed start replaces the iterations that it runs again."""
    rows: list[dict[str, Any]] = []
    events: list[dict[str, Any]] = []
    for folder in starts:
        own = sorted(_records(folder / "metrics.jsonl", STEP), key=lambda row: row[STEP])
        first = own[0][STEP] if own else math.inf
        rows = [row for row in rows if row[STEP] < first] + own
        events = [event for event in events if event["step"] < first]
        events += _records(folder / "events.jsonl", "step")
    return rows, events


def write_report(run: Path) -> Path:
    """Writes `report.html` into a run's folder, or that of slime's starts, and returns its path."""
    starts = _starts(run)
    rows, events = _history(starts)
    episodes = {"Episodes of the last iteration": _latest_episodes(run / "trajectories")}
    for folder in sorted(run.glob("evaluations/*")):
        episodes[f"Episodes of the evaluation {folder.name}"] = _latest_episodes(folder)
    plots = draw_plots(rows, {event["step"] for event in events if not event.get("repeat")})
    # A run's last row may hold only its final evaluation.
    iterations = [row for row in rows if any(not key.startswith((STEP, "eval/")) for key in row)]
    last, config = iterations[-1] if iterations else {}, starts[-1] / "config.yaml"
    templates = Environment(loader=PackageLoader("specroll.monitor.report", "."), autoescape=True)
    page = templates.get_template("page.html").render(
        name=run.resolve().name,
        iterations=len(iterations),
        failures={title: _total(rows, form) for title, form in _FAILURES.items()},
        headlines={
            title: last[key]
            for key, title in _HEADLINES.items()
            if isinstance(last.get(key), int | float)
        },
        plots={
            section: {title: base64.b64encode(svg).decode() for title, svg in own.items()}
            for section, own in plots.items()
        },
        events=_folded(events),
        episodes=episodes,
        config=config.read_text("utf-8", "replace") if config.is_file() else None,
    )
    with atomic_file(run / "report.html") as partial:  # a closing run may write it too
        partial.write_text(page, "utf-8", "replace")
    return run / "report.html"
