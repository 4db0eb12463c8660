"""Keeps the balance of a run: the time that speculation saved, less the time that specroll took."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from rollout.metrics import STEP_KEY, Metrics
from sglang_bridge.protocol import Handshake

NET_KEY, TOTAL_KEY = "spec/net_saved_s", "spec/net_saved_total_s"
SAVED_KEY, OVERHEAD_KEY = "spec/rollout_saved_s", "spec/overhead_s"
GPU_HOURS_KEY, BREAK_EVEN_KEY = "spec/net_saved_total_gpu_hours", "spec/break_even_step"
_HOUR_S = 3600


class Ledger:
    """Adds up each iteration's net saving."""

    def __init__(self) -> None:
        self.trainer_gpus: Collection[str] = ()
        """The ids of the trainer's GPUs, which wait for a rollout too. Engines may share them."""
        self._total_s = self._gpu_hours = 0.0
        self._break_even: float | None = None

    def resume(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Goes on from the last of the rows that earlier starts of this run have logged."""
        for row in rows:
            if isinstance(row.get(TOTAL_KEY), int | float):
                self._total_s, self._break_even = row[TOTAL_KEY], row.get(BREAK_EVEN_KEY)
                self._gpu_hours = row.get(GPU_HOURS_KEY) or 0.0

    def add(
        self, step: float, saved_s: float, overhead_s: float, engines: Iterable[Handshake]
    ) -> Metrics:
        """Enters an iteration, and returns its metrics."""
        gpus = {rank.gpu for engine in engines for rank in engine.ranks if rank.gpu}
        net_s = saved_s - overhead_s
        self._total_s += net_s
        self._gpu_hours += net_s * len(gpus.union(self.trainer_gpus)) / _HOUR_S
        if self._total_s <= 0:
            self._break_even = None
        elif self._break_even is None:
            self._break_even = step
        return {
            NET_KEY: net_s,
            TOTAL_KEY: self._total_s,
            GPU_HOURS_KEY: self._gpu_hours if gpus else None,
            BREAK_EVEN_KEY: self._break_even,
            SAVED_KEY: saved_s,
            OVERHEAD_KEY: overhead_s,
        }


def total_in_words(row: Mapping[str, Any]) -> str:
    """Returns a row's total with its sign, in GPU hours if it has those."""
    if isinstance(hours := row.get(GPU_HOURS_KEY), int | float):
        return f"{hours:+,.2f} GPU hours"
    return f"{row[TOTAL_KEY]:+,.1f} s"


def balance_in_words(row: Mapping[str, float]) -> str:
    """Returns the start of a step line."""
    words = f"net saved {row[NET_KEY]:+,.1f} s, in all {total_in_words(row)}"
    return f"{words}, broke even" if row.get(BREAK_EVEN_KEY, -1) == row.get(STEP_KEY) else words
