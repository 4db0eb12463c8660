"""Judges a rehearsal by its exit statuses, its metrics and its alarms."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from draft.training import state as training_state
from specroll.monitor.alarms import ADVICE
from specroll.rehearsal.cause import cause_in
from specroll.rehearsal.process import DEADLINE_S
from specroll.slime.launch.plan import ALGORITHM, Plan
from specroll.slime.launch.summary import why_draft_is_not_trained, why_target_is_not_verified


@dataclass(frozen=True)
class Finding:
    is_good: bool
    text: str

    def __str__(self) -> str:
        return f"{'ok' if self.is_good else 'FAILED'}: {self.text}"


def _read(runs: Path, name: str) -> list[dict[str, Any]]:
    files = sorted(runs.glob(f"*/{name}"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def failure_of(launch: str, status: int | None, log: Path) -> Finding:
    """Describes a launch that did not end well, with the cause that its log shows."""
    ending = f"did not end in {DEADLINE_S} s" if status is None else f"exited with status {status}"
    cause = cause_in(log.read_text("utf-8", errors="replace"))
    return Finding(False, "\n    ".join([f"{launch} {ending}. See {log}.", *cause]))


def alarms(runs: Path) -> Iterator[Finding]:
    """Yields each alarm that is more than advice, once, and that of metrics that were lost."""
    events = {event["name"]: event for event in _read(runs, "events.jsonl")[::-1]}
    for name, event in reversed(events.items()):
        if name not in ADVICE or name == "metrics-failed":
            text = f"{name} in iteration {event['step']}: {event['evidence']}. {event['fix']}"
            yield Finding(event["repaired"], text)


def _optimizer_steps(folder: Path, version: int) -> int:
    state: dict[str, Tensor] = {}
    training_state.load(folder, version, state.update)
    return max((int(n) for name, n in state.items() if name.startswith("step.")), default=0)


def _draft(plan: Plan, rows: list[dict[str, Any]], checkpoints: Path) -> Iterator[Finding]:
    *before, resumed = rows
    folders = list(checkpoints.glob(f"specroll/*_{len(before) - 1:07d}"))
    saved = [plan.kind.draft.load(folder).version for folder in folders]
    # The last round is in no row, since the draft's metrics are logged an iteration late.
    logged = sum(row.get("draft/updates", 0) for row in before)
    updates = max([logged, *map(_optimizer_steps, folders, saved)])
    text = f"The draft had {updates} updates, and engines served version "
    yield Finding(updates > 0, f"{text}{before[-1].get('sync/draft_version')}.")
    version = resumed.get("sync/draft_version")
    yield Finding(
        saved == [version],
        f"The resumed run served version {version}, "
        + (f"and {saved[0]} was saved." if saved else "and no draft was saved."),
    )


def findings(plan: Plan, runs: Path, checkpoints: Path) -> Iterator[Finding]:
    """Yields what two launches that both ended well have shown."""
    rows, iterations = _read(runs, "metrics.jsonl"), plan.settings.rehearsal.iterations
    if len(rows) != iterations + 1:
        yield Finding(
            False, f"{len(rows)} of {iterations} iterations and a resumed one were logged."
        )
        return
    yield Finding(True, f"{iterations} iterations, a save and a resumed iteration ran.")
    if not why_target_is_not_verified(plan):
        is_verified = any("sync/target_verified_at" in row for row in rows)
        yield Finding(
            is_verified, f"The target was {'' if is_verified else 'never '}the trainer's."
        )
    lengths = [f"{row['spec/accept_length']:.2f}" for row in rows if "spec/accept_length" in row]
    if plan.command.get(ALGORITHM):
        yield Finding(
            bool(lengths), f"The tiny draft's accept length: {', '.join(lengths) or 'none'}."
        )
    if not why_draft_is_not_trained(plan):
        yield from _draft(plan, rows, checkpoints)
    if failed := sum(row["rollout/failed_episodes"] for row in rows):
        yield Finding(False, f"{failed} episodes failed. The log says why.")
    if plan.settings.tools:
        rate = max(row.get("tools/valid_call_rate", 0) for row in rows)
        outcome = "were called" if rate else "got no valid call, which random text may never make"
        yield Finding(True, f"Your tools {outcome}.")
