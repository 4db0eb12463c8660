"""Matches the trainer's digests, which come late, with those that the engines had."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sglang_bridge.protocol import Digests, Layout, Role
from sglang_bridge.weights.digest import Drift
from specroll.slime.shared_store import ROLLOUTS_KEPT, LayoutDigests
from weight_sync.verify import drift_from

EngineWeights = Mapping[str, tuple[Layout, Digests]]
"""A model's layout and digests on each engine, by URL."""
Drifts = dict[str, Drift | None]
"""How each engine that could be compared differs, by URL."""


@dataclass(frozen=True)
class Comparison:
    """The trainer's weights of iteration `step`, against the engines' in two rollouts.

    Iteration k trains from the weights of rollout k, or of rollout k + 1 in an asynchronous run, so
    either may match.
    """

    step: int
    drifts: dict[int, Drifts]

    @property
    def matching_rollouts(self) -> list[int]:
        return [k for k, found in self.drifts.items() if found and not any(found.values())]


class DigestHistory:
    """Keeps one model's digests on the engines, for the last few rollouts."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self.rollouts: dict[int, EngineWeights] = {}
        self._waiting: list[tuple[int, LayoutDigests]] = []

    def record(self, rollout_id: int, weights: EngineWeights) -> None:
        self.rollouts = {k: v for k, v in self.rollouts.items() if k > rollout_id - ROLLOUTS_KEPT}
        self.rollouts[rollout_id] = weights

    def _drifts(self, rollout_id: int, expected: LayoutDigests) -> Drifts:
        return {
            url: drift_from(self._role, layout, expected[layout.id], actual)
            for url, (layout, actual) in self.rollouts.get(rollout_id, {}).items()
            if layout.id in expected
        }

    def compare(self, arrived: Iterable[tuple[int, LayoutDigests]]) -> list[Comparison]:
        """Takes the trainer's digests with their iterations, and returns the finished comparisons.

        Digests that do not match their own rollout wait for the next one.
        """
        pending = self._waiting + [(step, expected) for step, expected in arrived if expected]
        self._waiting, finished = [], []
        for step, expected in pending:
            comparison = Comparison(step, {k: self._drifts(k, expected) for k in (step, step + 1)})
            if comparison.matching_rollouts or max(self.rollouts, default=step) > step:
                finished.append(comparison)
            else:
                self._waiting.append((step, expected))
        return finished
