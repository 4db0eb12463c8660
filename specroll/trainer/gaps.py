"""Measures the gap between the trainer's and the engines' log-probs, where there should be none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rollout import Trajectory
from sglang_bridge.client import EngineClient
from sglang_bridge.scoring import Excerpt, raw_log_probs
from specroll.trainer.sampling_bias import BiasMeter
from specroll_core.adapters import adapted_modules, is_switched_off

_WATCHED_PAIRS, _WATCHED_ELEMENTS = 4, 4096
_STALE_EPISODES = 4


def _sample(parameter: Tensor) -> Tensor:
    local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
    flat = local.detach().flatten()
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


@dataclass
class StaleScores:
    """The trainer's raw log-probs of tokens that older weights sampled, from each of its passes."""

    excerpt: Excerpt
    passes: list[list[float]] = field(default_factory=list)
    is_the_policys: bool = False
    """Whether the one pass is known to be the policy's. Otherwise some may be a reference's."""

    def add(self, log_probs: Tensor, *, is_the_policys: bool) -> None:
        earlier = [] if is_the_policys else self.passes
        self.passes, self.is_the_policys = [*earlier, log_probs.tolist()], is_the_policys

    def reading(self, engines: Sequence[float]) -> _Reading:
        totals = (torch.tensor(self.passes) - torch.tensor(engines)).abs().sum(1).tolist()
        each = (_Reading(total, len(engines), self.is_the_policys) for total in totals)
        return min(each, key=lambda reading: reading.rank)


async def rescored_gap(
    engines: Sequence[EngineClient], scores: Sequence[StaleScores]
) -> float | None:
    """Returns the gap on stale tokens. The engines must hold the weights that the trainer scored.

    The log-probs that came with those tokens would add the policy's own progress to the gap.
    """
    chosen = scores[:_STALE_EPISODES]
    theirs = await raw_log_probs(engines, [one.excerpt for one in chosen])
    readings = [one.reading(found) for one, found in zip(chosen, theirs, strict=True) if found]
    tokens = sum(reading.tokens for reading in readings)
    return sum(reading.total for reading in readings) / tokens if tokens else None


class GapMeter:
    """Keeps one reading for each episode, from a pass of the very weights that sampled it.

    So it ignores passes after an optimizer step or with adapters off. Tokens of older versions give
    no reading, and a few of them are kept for `rescored_gap`.
    """

    def __init__(self, policy: nn.Module) -> None:
        self._model = policy
        self._adapted = list(adapted_modules(self._model).values())
        self._watched: list[tuple[Tensor, Tensor]] = []
        self.version = -1
        self.bias = BiasMeter()
        """It reads the same passes, and stale tokens too."""
        self._readings: dict[Trajectory, _Reading] = {}
        self._stale: dict[Trajectory, StaleScores] = {}
        self.is_listening = False
        self.has_seen_16_bits = False
        """Whether a pass was in 16 bits, as under autocast, whatever the parameters are in."""

    def synced(self, version: int) -> None:
        """Remembers some of the weights that were just pushed.

        Their values show an optimizer step of any kind, which no hook or version counter does.
        """
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        # In pairs, since LoRA's first step changes only every second matrix.
        starts = range(0, len(trained), max(2, len(trained) // _WATCHED_PAIRS))
        self._watched = [(p, _sample(p)) for start in starts for p in trained[start : start + 2]]
        self.version = version
        self._stale.clear()  # engines can no longer score them under the same weights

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
        counts = (versions == self.version).float()
        values = torch.stack([gaps.abs().where(counts > 0, 0), counts], 1)
        sums = values.new_zeros(len(episodes), 2).index_add_(0, index, values).tolist()
        for episode, (total, tokens) in zip(episodes, sums, strict=True):
            if tokens:
                new = _Reading(total, tokens, is_the_policys)
                self._readings[episode] = min(
                    self._readings.get(episode, new), new, key=lambda reading: reading.rank
                )

    def wanted_scores(self, episode: Trajectory) -> StaleScores | None:
        """Returns where an episode's raw log-probs are to go, if they are wanted."""
        if self._readings:
            return None
        if episode not in self._stale and len(self._stale) < _STALE_EPISODES:
            excerpt = Excerpt.of(episode.tokens, episode.sampled_positions)
            self._stale[episode] = StaleScores(excerpt)
        scores = self._stale.get(episode)
        return None if scores is None or scores.is_the_policys else scores

    def stale_scores(self) -> list[StaleScores]:
        return [scores for scores in self._stale.values() if scores.passes]

    def totals(self) -> tuple[float, float]:
        """Returns the sum of the absolute gaps since `clear`, and their number."""
        readings = self._readings.values()
        return sum(r.total for r in readings), sum(r.tokens for r in readings)

    def clear(self) -> None:
        self._readings.clear()
        self.bias.clear()
