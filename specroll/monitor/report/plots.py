"""Draws the report's plots from the rows of metrics.jsonl."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rollout.metrics import EVALUATION_PATTERN, HELD_OUT_REWARD_PATTERN
from specroll.monitor.ledger import NET_KEY, OVERHEAD_KEY, SAVED_KEY, TOTAL_KEY

Rows = Sequence[Mapping[str, Any]]

STEP = "rollout/step"
_POSITION = "spec/accept_rate_pos/"
_PHASES = {
    "time/rollout_s": "rollout",
    "time/train_s": "policy step",
    "time/draft_s": "draft",
    "time/sync_s": "sync",
    "time/checks_s": "checks",
    "time/eval_s": "evaluation",
}


_MAX_POINTS, _MAX_OWN_PLOTS, _MAX_LINES = 400, 24, 8
_SPECROLLS = re.compile(
    r"(spec|sync|draft|health|engine|tools|eval)/.*|time/(rollout|train|draft|sync|checks|eval)_s"
    r"|rollout/(step|reward(_std|_min)?|scores/.*|(failed_)?episodes|tokens_per_s|response_length"
    r"|truncated_share|equal_groups_share|turns|staleness)|train/(logprob_gap|sampling_bias)"
)
# Each plot's unit, and its lines: a key's pattern with a label, in which \1 is what that matched.
_SAVING_PLOTS = {
    "Net time saved so far": ("seconds", {TOTAL_KEY: "total"}),
    "Time saved and spent": (
        "seconds per iteration",
        {NET_KEY: "net", SAVED_KEY: "saved in rollouts", OVERHEAD_KEY: "spent by specroll"},
    ),
    "Speed-up of rollouts": ("times", {"spec/estimated_speedup": "estimate"}),
    "Steps that drafted nothing": ("share", {"spec/off_share": "all engines"}),
}
_POLICY_PLOTS = {
    "Reward": (
        "reward",
        {"rollout/reward": "mean", "rollout/reward_std": "spread", HELD_OUT_REWARD_PATTERN: r"\1"},
    ),
    "Scores": (
        "mean",
        {"rollout/scores/(.*)": r"\1", f"{EVALUATION_PATTERN}/scores/(.*)": r"\1: \2"},
    ),
    "Response length": (
        "sampled tokens",
        {"rollout/response_length": "mean", f"{EVALUATION_PATTERN}/response_length": r"\1"},
    ),
    "Turns": ("per episode", {"rollout/turns": "mean"}),
    "Truncated episodes and equal groups": (
        "share",
        {"rollout/truncated_share": "truncated", "rollout/equal_groups_share": "equal rewards"},
    ),
    "Failed episodes": (
        "per iteration",
        {"rollout/failed_episodes": "training", f"{EVALUATION_PATTERN}/failed_episodes": r"\1"},
    ),
    "Log-prob gap": ("per token", {"train/logprob_gap": "trainer against engines"}),
    "Sampling bias": ("standard errors", {"train/sampling_bias": "surprisal less entropy"}),
    "Tool calls": (
        "per iteration",
        {"tools/(.*)/calls": r"\1", "tools/(.*)/errors": r"\1 errors"},
    ),
    "Tool time": ("seconds per call", {"tools/(.*)/mean_s": r"\1"}),
}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _averaged(rows: Rows) -> Rows:
    """Averages neighbouring rows of a long run, whose plots would be megabytes of overlap."""
    if (size := math.ceil(len(rows) / _MAX_POINTS)) <= 1:
        return rows
    averaged = []
    for start in range(0, len(rows), size):
        values = defaultdict(list)
        for row in rows[start : start + size]:
            for key, value in row.items():
                if not key.startswith("engine/") and _is_number(value):
                    values[key].append(value)
        averaged.append({key: sum(each) / len(each) for key, each in values.items()})
    return averaged


def _series(rows: Rows, key: str, missing: float = math.nan) -> list[float]:
    return [row[key] if _is_number(row.get(key)) else missing for row in rows]


def _line(axes: Any, rows: Rows, key: str, label: str, **style: Any) -> None:
    if rows := [row for row in rows if _is_number(row.get(key))]:  # evaluations are far apart
        style = {"marker": "o", "markersize": 4 if len(rows) < 60 else 0} | style
        # To matplotlib, $ begins a formula, and a leading underscore hides a label.
        text = label[:40].replace("$", r"\$").lstrip("_") or "value"
        axes.plot(_series(rows, STEP), _series(rows, key), label=text, **style)


def _accept_length(axes: Any, rows: Rows, alarm_steps: Collection[float]) -> None:
    _line(axes, rows, "spec/accept_length", "live", color="C0", linewidth=2.2)
    if _series(rows, "spec/accept_length_min", 0) != _series(rows, "spec/accept_length", 0):
        _line(axes, rows, "spec/accept_length_min", "worst engine", color="C0", alpha=0.35)
    _line(axes, rows, "spec/probe_accept_length", "probe", color="C1")
    _line(
        axes, rows, "spec/expected_accept_length", "expected", color="k", linestyle=":", marker=""
    )
    spacing = math.ceil(max(alarm_steps, default=0) / _MAX_POINTS) or 1
    for number, step in enumerate(sorted({step // spacing * spacing for step in alarm_steps})):
        axes.axvline(step, color="C3", alpha=0.4, linestyle="--", label=None if number else "alarm")
    axes.set_ylim(bottom=0.9)
    axes.set_ylabel("tokens per verify step")


def _positions(axes: Any, rows: Rows) -> None:
    keys = {key for row in rows for key in row if key.startswith(_POSITION)}
    for key in sorted(keys, key=lambda key: (len(key), key)):
        _line(axes, rows, key, f"position {key.removeprefix(_POSITION)}")
    axes.set_ylim(-0.03, 1.03)
    axes.set_ylabel("share of verify steps")


def _lines(
    rows: Rows, keys: Sequence[str], unit: str, labels: Mapping[str, str], axes: Any
) -> None:
    matches = ((re.fullmatch(form, key), label) for form, label in labels.items() for key in keys)
    for found, label in islice(((found, label) for found, label in matches if found), _MAX_LINES):
        _line(axes, rows, found[0], found.expand(label))
    axes.set_ylabel(unit)


def _around_zero(
    rows: Rows, keys: Sequence[str], unit: str, labels: Mapping[str, str], axes: Any
) -> None:
    _lines(rows, keys, unit, labels, axes)
    axes.axhline(0, color="k", linewidth=0.8)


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
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def draw_plots(rows: Rows, alarm_steps: Collection[float]) -> dict[str, dict[str, bytes]]:
    """Returns an SVG by section and title, for each plot that the run has data for."""
    rows = _averaged(rows)
    keys = list(dict.fromkeys(key for row in rows for key in row))
    own = [key for key in keys if not _SPECROLLS.fullmatch(key)][:_MAX_OWN_PLOTS]
    sections: dict[str, dict[str, Callable[[Any], None]]] = {
        "Speculation": {
            **{title: partial(_around_zero, rows, keys, *p) for title, p in _SAVING_PLOTS.items()},
            "Accept length": lambda axes: _accept_length(axes, rows, alarm_steps),
            "Acceptance by draft position": lambda axes: _positions(axes, rows),
        },
        "Policy": {
            title: partial(_lines, rows, keys, *plot) for title, plot in _POLICY_PLOTS.items()
        },
        "Time": {"Where the time went": lambda axes: _time(axes, rows)},
        "Your metrics": {key: partial(_lines, rows, [key], "", {"(?s).*": "value"}) for key in own},
    }
    return {
        section: {title: svg for title, draw in plots.items() if (svg := _svg(draw))}
        for section, plots in sections.items()
    }
