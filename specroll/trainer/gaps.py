"""Measures the gap between the trainer's and the engines' log-probs, where there should be none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from draft.adapters import adapted_modules, is_switched_off
from rollout import Trajectory

_WATCHED_PAIRS, _WATCHED_ELEMENTS = 4, 4096


def _sample(parameter: Tensor) -> Tensor:
    flat = (
        (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach().flatten()
    )
    return flat[:: max(1, len(flat) // _WATCHED_ELEMENTS)].to("cpu", copy=True)


@dataclass(frozen=True)
class _Reading:
    total: float
    tokens: float
    is_the_policys: bool

    @property
    def rank(self) -> tuple[bool, float]:
        """Lower for the reading that is likelier the policy's, and not a reference model's."""
        mean = self.total / self.tokens
        return not self.is_the_policys, mean if math.isfinite(mean) else -1


class GapMeter:
    """Keeps one reading for each episode, from a pass of the very weights that sampled it.

    So it ignores passes after an optimizer step or with adapters off, and tokens of older versions.
    """

    def __init__(self, policy: nn.Module) -> None:
        self._model = policy
        self._adapted = list(adapted_modules(self._model).values())
        self._watched: list[tuple[Tensor, Tensor]] = []
        self._version = -1
        self._readings: dict[Trajectory, _Reading] = {}
        self.is_listening = False

    def synced(self, version: int) -> None:
        """Remembers some of the weights that were just pushed.

        Their values show an optimizer step of any kind, which no hook or version counter does.
        """
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        # In pairs, since LoRA's first step changes only every second matrix.
        starts = range(0, len(trained), max(2, len(trained) // _WATCHED_PAIRS))
        self._watched = [(p, _sample(p)) for start in starts for p in trained[start : start + 2]]
        self._version = version

    @property
    def adapters_are_off(self) -> bool:
        return any(map(is_switched_off, self._adapted))

    def wants(self, episodes: Sequence[Trajectory]) -> bool:
        """Returns whether a reading of these episodes, taken now, could count."""
        readings = map(self._readings.get, episodes)
        return (
            self.is_listening
            and not all(reading and reading.is_the_policys for reading in readings)
            and not self.adapters_are_off
            and all(torch.equal(_sample(live), then) for live, then in self._watched)
        )

    def note(
        self,
        episodes: Sequence[Trajectory],
        index: Tensor,
        versions: Tensor,
        gaps: Tensor,
        *,
        is_the_policys: bool,
    ) -> None:
        """Takes some tokens' gaps, with each one's place in `episodes` and its weight version."""
        counts = (versions == self._version).float()
        values = torch.stack([gaps.abs().where(counts > 0, 0), counts], 1)
        sums = values.new_zeros(len(episodes), 2).index_add_(0, index, values).tolist()
        for episode, (total, tokens) in zip(episodes, sums, strict=True):
            if tokens:
                new = _Reading(total, tokens, is_the_policys)
                self._readings[episode] = min(
                    self._readings.get(episode, new), new, key=lambda reading: reading.rank
                )

    def totals(self) -> tuple[float, float]:
        """Returns the sum of the absolute gaps since `clear`, and their number."""
        readings = self._readings.values()
        return sum(r.total for r in readings), sum(r.tokens for r in readings)

    def clear(self) -> None:
        self._readings.clear()
