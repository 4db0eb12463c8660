"""Stores the measurements of `specroll bench`, and prints them as tables with a recommendation."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel
from rich.console import Console
from rich.table import Table

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.step_costs import bucket_of
from specroll.bench.arms import ARMS, FROZEN, NONE, ONLINE
from specroll_core.atomic import atomic_file

_PHASES = {"rollout": "Rollout", "train": "Policy step", "upkeep": "Draft, sync, checks"}


class Rollout(BaseModel):
    """The token count, duration and accept counts of one timed rollout."""

    tokens: int
    seconds: float
    verify_steps: int
    accepted: int
    estimated_speedup: float | None = None
    """What `spec/estimated_speedup` would read for this rollout."""


def _tokens_per_s(rollouts: Sequence[Rollout]) -> float:
    return sum(r.tokens for r in rollouts) / sum(r.seconds for r in rollouts)


class Results(BaseModel):
    """All measurements of one benchmark, as saved in `bench.json`."""

    format: int = 1
    concurrency: int
    """The number of episodes that an engine runs at once in this config's iterations."""
    draft_steps: int
    is_untrained: bool = False
    """Whether the draft began untrained. `rollouts` then come before it has learnt anything."""
    iterations: list[dict[str, dict[str, float]]] = []
    """The seconds spent, by iteration, arm and phase."""
    rollouts: dict[int, list[dict[str, Rollout]]] = {}
    """The timed rollouts, by batch size, round and arm."""
    step_speedups: dict[int, dict[int, float]] = {}
    """The speed-ups that the online arm's engine timed, by batch size and draft step count."""

    def save(self, folder: Path) -> None:
        with atomic_file(folder / "bench.json") as partial:
            partial.write_text(self.model_dump_json(indent=1))

    def of(self, size: int, arm: str) -> list[Rollout]:
        """Returns an arm's rollouts at one batch size, one per round."""
        return [arms[arm] for arms in self.rollouts[size]]

    def speedup(self, size: int, arm: str) -> float:
        """Returns an arm's tokens per second at one batch size, relative to no speculation."""
        return _tokens_per_s(self.of(size, arm)) / _tokens_per_s(self.of(size, NONE))

    def iteration_s(self, arm: str) -> float:
        """Returns the mean seconds of an arm's whole iterations."""
        return fmean(sum(arms[arm].values()) for arms in self.iterations)

    def best_steps(self, size: int) -> int:
        """Returns the best number of draft steps for a batch size.

        That is 0 unless a draft beat no speculation at the nearest measured size. Otherwise the
        engine's nearest timings decide, and without any it is the configured number.
        """
        nearest = _nearest(self.rollouts, size)
        if max(self.speedup(nearest, FROZEN), self.speedup(nearest, ONLINE)) <= 1:
            return 0
        if not self.step_speedups:
            return self.draft_steps
        speedups = self.step_speedups[_nearest(self.step_speedups, bucket_of(size))]
        return max(speedups, key=speedups.__getitem__)


def _nearest(sizes: Iterable[int], size: int) -> int:
    return min(sizes, key=lambda other: max(other / size, size / other))


def _rollout_table(results: Results) -> Table:
    speedups = ("Speed-up", "By round", "Estimate")
    columns = ("Batch", "Draft", "Tokens/s", *speedups, "Accept length", "Best steps")
    title = "Rollouts, before any training" if results.is_untrained else "Rollouts"
    table = Table(*columns, title=title, padding=0)
    for size, rounds in results.rollouts.items():
        for arm in ARMS:
            rollouts = results.of(size, arm)
            by_round = [_tokens_per_s([arms[arm]]) / _tokens_per_s([arms[NONE]]) for arms in rounds]
            counts = AcceptCounts.total(AcceptCounts(r.verify_steps, r.accepted) for r in rollouts)
            estimates = [r.estimated_speedup for r in rollouts if r.estimated_speedup]
            table.add_row(
                str(size) if arm == NONE else "",
                arm,
                f"{_tokens_per_s(rollouts):.1f}",
                f"{results.speedup(size, arm):.2f}",
                "" if arm == NONE else f"{min(by_round):.2f}-{max(by_round):.2f}",
                f"{fmean(estimates):.2f}" if estimates else "",
                f"{counts.accept_length:.2f}" if counts.accept_length else "",
                str(results.best_steps(size)) if arm == ONLINE else "",
                end_section=arm == ONLINE,
            )
    return table


def _iteration_table(results: Results, title: str) -> Table:
    title += f", at batch {results.concurrency}"
    table = Table("Draft", *_PHASES.values(), "Whole", "Speed-up", title=title)
    for arm in ARMS:
        phases = [fmean(arms[arm][phase] for arms in results.iterations) for phase in _PHASES]
        whole = results.iteration_s(arm)
        speedup = results.iteration_s(NONE) / whole
        table.add_row(arm, *(f"{s:.1f}" for s in (*phases, whole)), f"{speedup:.2f}")
    return table


def advice(results: Results) -> str:
    """Returns the recommended number of draft steps, with any caveats, as text."""
    best = {size: results.best_steps(size) for size in (*results.rollouts, results.concurrency)}
    if not (most := max(best.values())):
        return "Recommended: 0 steps, so no draft. Speculation does not pay at these batch sizes."
    lines = [
        f"Recommended: engine.draft_steps: {most}. With a fixed count, take "
        f"{best[results.concurrency]} for batch {results.concurrency}."
    ]
    if most == results.draft_steps:
        lines.append(f"No more were tried: see --set engine.draft_steps={most + 2}.")
    if results.iterations and results.iteration_s(ONLINE) > results.iteration_s(NONE):
        lines.append("Over whole iterations, the online draft costs more time than it saves here.")
    return "\n".join(lines)


def show(results: Results) -> None:
    """Prints the result tables and the recommendation."""
    console = Console(highlight=False, markup=False)
    if results.rollouts:
        console.print(_rollout_table(results))
    if results.iterations:
        first = results.model_copy(update={"iterations": results.iterations[:1]})
        console.print(_iteration_table(first, "Seconds of the first iteration"))
    if (count := len(results.iterations)) > 1:
        console.print(_iteration_table(results, f"Mean seconds of all {count} iterations"))
    if results.rollouts:
        print(advice(results))
