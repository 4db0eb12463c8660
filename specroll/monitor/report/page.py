"""Reads a run folder, which may still be growing, and writes its report."""

import base64
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from rollout.metrics import FAILED_EPISODES_PATTERN
from specroll.monitor.episodes import EpisodeRow, varied
from specroll.monitor.history import history, records, starts_of
from specroll.monitor.ledger import (
    BREAK_EVEN_KEY,
    OVERHEAD_KEY,
    SAVED_KEY,
    TOTAL_KEY,
    total_in_words,
)
from specroll.monitor.report.plots import STEP, draw_plots
from specroll.storage.run_dir import ENDING
from specroll_core.atomic import atomic_file

_ENGINES_NAMED = 3
_HEADLINES = {
    "spec/estimated_speedup": "speed-up",
    "spec/accept_length": "accept length",
    "spec/probe_accept_length": "probe",
    "spec/expected_accept_length": "expected",
    "rollout/reward": "reward",
    "tools/valid_call_rate": "valid calls",
    "rollout/tokens_per_s": "tokens/s",
}
_FAILURES = {
    "failed episodes": FAILED_EPISODES_PATTERN,
    "tool errors": "tools/.+/errors",
}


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
    return varied(list(map(EpisodeRow.of_record, records(latest, "response_length"))))


def _balance(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns the figures that lead the page, unless the run has measured no saving."""
    measured = [row for row in rows if isinstance(row.get(TOTAL_KEY), int | float)]
    if not measured:
        return None
    return {
        "total": total_in_words(measured[-1]),
        "total_s": measured[-1][TOTAL_KEY],
        "break_even": measured[-1].get(BREAK_EVEN_KEY),
        "saved_s": _total(measured, SAVED_KEY),
        "overhead_s": _total(measured, OVERHEAD_KEY),
    }


def _text_of(file: Path) -> str | None:
    return file.read_text("utf-8", "replace") if file.is_file() else None


def write_report(run: Path) -> Path:
    """Writes `report.html` into a run's folder, or that of slime's starts, and returns its path."""
    starts = starts_of(run)
    rows, events = history(starts)
    episodes = {"Episodes of the last iteration": _latest_episodes(run / "trajectories")}
    for folder in sorted(run.glob("evaluations/*")):
        episodes[f"Episodes of the evaluation {folder.name}"] = _latest_episodes(folder)
    plots = draw_plots(rows, {event["step"] for event in events if not event.get("repeat")})
    # A run's last row may hold only its final evaluation.
    iterations = [row for row in rows if any(not key.startswith((STEP, "eval/")) for key in row)]
    last = iterations[-1] if iterations else {}
    templates = Environment(loader=PackageLoader("specroll.monitor.report", "."), autoescape=True)
    page = templates.get_template("page.html").render(
        name=run.resolve().name,
        balance=_balance(rows),
        ending=_text_of(starts[-1] / ENDING),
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
        config=_text_of(starts[-1] / "config.yaml"),
    )
    with atomic_file(run / "report.html") as partial:  # a closing run may write it too
        partial.write_text(page, "utf-8", "replace")
    return run / "report.html"
