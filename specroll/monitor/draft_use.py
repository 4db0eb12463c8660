"""Measures what the engines make of the draft, which sets the price of training it."""

from collections.abc import Iterable
from statistics import fmean

from draft.training.schedule import DraftUse
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Handshake
from specroll.monitor.traffic import Traffic


class DraftUseMeter:
    """Turns the engines' running totals into each iteration's `DraftUse`."""

    def __init__(self) -> None:
        self._drafting_s: dict[str, float] = {}

    def read(
        self,
        engines: Iterable[Handshake],
        traffic: Traffic,
        upkeep_s: float,
        iterations_left: int | None = None,
    ) -> DraftUse:
        """Returns the use since the last call, from handshakes that came after `traffic`."""
        before = self._drafting_s
        self._drafting_s = now = {engine.instance: engine.drafting_s for engine in engines}
        seconds = fmean([total - before.get(engine, 0) for engine, total in now.items()] or [0])
        live = AcceptCounts.total(traffic.counts.values())
        return DraftUse(
            min(seconds, traffic.rollout_s),
            live.verify_steps,
            live.accepted,
            live.first_drafts().accepted,
            upkeep_s,
            iterations_left,
        )
