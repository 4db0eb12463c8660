"""Counts what the engines accepted on training samples, from their cumulative counters."""

from collections.abc import Mapping

from sglang_bridge.counts import AcceptCounts

Reading = Mapping[str, tuple[str, AcceptCounts]]
"""Each engine's instance id and its counts since it started, by URL."""


class LiveCounts:
    """Adds up the counts between readings, and leaves out those of probes and evaluations.

    A fully asynchronous rollout also generates between the calls of its rollout function.
    """

    def __init__(self) -> None:
        self._last: Reading = {}
        self._totals: dict[str, AcceptCounts] = {}

    def skip_to(self, reading: Reading) -> None:
        self._last = reading

    def add_until(self, reading: Reading) -> None:
        for url, (instance, now) in reading.items():
            if url in self._last and self._last[url][0] == instance:
                new = now.since(self._last[url][1])
                self._totals[url] = AcceptCounts.total([self._totals.get(url, AcceptCounts()), new])
        self._last = reading

    def take(self) -> dict[str, AcceptCounts]:
        """Returns each engine's counts since the last call, by URL."""
        totals, self._totals = self._totals, {}
        return totals
