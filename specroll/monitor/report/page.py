"""Reads a run folder, which may still be growing, and writes its report."""

import base64
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from specroll.errors import ConfigError
from specroll.monitor.report.plots import STEP, draw_plots

_EPISODES = 8
_HEADLINES = {
    "spec/accept_length": "accept length",
    "spec/probe_accept_length": "probe",
    "spec/expected_accept_length": "expected",
    "rollout/reward": "reward",
    "tools/valid_call_rate": "valid calls",
    "rollout/tokens_per_s": "tokens/s",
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


def write_report(run: Path) -> Path:
    """Writes `report.html` into a run folder, and returns its path."""
    if not (run / "metrics.jsonl").is_file():
        raise ConfigError(f"{run} has no metrics.jsonl. Give the folder of a run that has a step.")
    rows = sorted(_records(run / "metrics.jsonl", STEP), key=lambda row: row[STEP])
    events = list(_records(run / "events.jsonl", "step"))
    latest = max(run.glob("trajectories/*.jsonl"), default=run)
    plots = draw_plots(rows, {event["step"] for event in events if not event.get("repeat")})
    last, config = rows[-1] if rows else {}, run / "config.yaml"
    templates = Environment(loader=PackageLoader("specroll.monitor.report", "."), autoescape=True)
    page = templates.get_template("page.html").render(
        name=run.resolve().name,
        iterations=len(rows),
        headlines={
            title: last[key]
            for key, title in _HEADLINES.items()
            if isinstance(last.get(key), int | float)
        },
        plots={title: svg and base64.b64encode(svg).decode() for title, svg in plots.items()},
        events=events,
        episodes=list(islice(_records(latest, "response_length"), _EPISODES)),
        config=config.read_text("utf-8", "replace") if config.is_file() else None,
    )
    (run / "report.html").write_text(page, "utf-8", "replace")
    return run / "report.html"
