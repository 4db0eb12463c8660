"""Draws the report's plots from the rows of metrics.jsonl."""

import io
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Rows = Sequence[Mapping[str, Any]]

STEP = "rollout/step"
_POSITION = "spec/accept_rate_pos/"
_PHASES = {
    "time/rollout_s": "rollout",
    "time/train_s": "policy step",
    "time/draft_s": "draft",
    "time/sync_s": "sync",
    "time/checks_s": "checks",
}


def _series(rows: Rows, key: str, missing: float = math.nan) -> list[float]:
    values = (row.get(key) for row in rows)
    return [value if isinstance(value, int | float) else missing for value in values]


def _line(axes: Any, rows: Rows, key: str, label: str, **style: Any) -> None:
    if not all(map(math.isnan, values := _series(rows, key))):
        style = {"marker": "o", "markersize": 4 if len(rows) < 60 else 1.5} | style
        axes.plot(_series(rows, STEP), values, label=label, **style)


def _accept_length(axes: Any, rows: Rows, alarm_steps: Collection[float]) -> None:
    _line(axes, rows, "spec/accept_length", "live", color="C0", linewidth=2.2)
    if _series(rows, "spec/accept_length_min", 0) != _series(rows, "spec/accept_length", 0):
        _line(axes, rows, "spec/accept_length_min", "worst engine", color="C0", alpha=0.35)
    _line(axes, rows, "spec/probe_accept_length", "probe", color="C1")
    _line(
        axes, rows, "spec/expected_accept_length", "expected", color="k", linestyle=":", marker=""
    )
    for number, step in enumerate(sorted(alarm_steps)):
        axes.axvline(step, color="C3", alpha=0.6, linestyle="--", label=None if number else "alarm")
    axes.set_ylim(bottom=0.9)
    axes.set_ylabel("tokens per verify step")


def _positions(axes: Any, rows: Rows) -> None:
    keys = {key for row in rows for key in row if key.startswith(_POSITION)}
    for key in sorted(keys, key=lambda key: (len(key), key)):
        _line(axes, rows, key, f"position {key.removeprefix(_POSITION).replace('$', '')}")
    axes.set_ylim(-0.03, 1.03)
    axes.set_ylabel("share of verify steps")


def _reward(axes: Any, rows: Rows) -> None:
    _line(axes, rows, "rollout/reward", "mean reward", color="C2")
    axes.set_ylabel("reward")


def _time(axes: Any, rows: Rows) -> None:
    bottom, steps = [0.0] * len(rows), _series(rows, STEP)
    edges = [*(step - 0.5 for step in steps), *(step + 0.5 for step in steps[-1:])]
    for key, label in _PHASES.items():
        if any(seconds := _series(rows, key, 0.0)):
            top = [low + height for low, height in zip(bottom, seconds, strict=True)]
            axes.stairs(top, edges, baseline=bottom, fill=True, label=label)
            bottom = top
    axes.set_ylabel("seconds")


def _svg(draw: Callable[[Any], None]) -> bytes | None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    draw(axes)
    if not axes.get_legend_handles_labels()[0]:
        return None
    axes.set_xlabel("iteration")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return image.getvalue()


def draw_plots(rows: Rows, alarm_steps: Collection[float]) -> dict[str, bytes | None]:
    """Returns an SVG for each plot's title, or None where the run has no data for it."""
    return {
        "Accept length": _svg(lambda axes: _accept_length(axes, rows, alarm_steps)),
        "Acceptance by draft position": _svg(lambda axes: _positions(axes, rows)),
        "Reward": _svg(lambda axes: _reward(axes, rows)),
        "Where the time went": _svg(lambda axes: _time(axes, rows)),
    }
