"""Trains a run's draft, of whatever kind, in a session and under slime alike."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor

from draft.base import BaseDraft, TargetWeights
from draft.drafting import Drafting
from draft.features import Features
from draft.training.online import OnlineDraft, OnlineSettings, UpdateResult
from draft.training.schedule import DraftUse
from rollout import Trajectory
from rollout.metrics import Metrics
from specroll.console import note

CAPTURED_KEY = "draft/captured_tokens"
RULE_KEY = "draft/accept_length_{}"


def sampled_tokens(episodes: Iterable[Trajectory]) -> Tensor:
    ids = [episode.tokens[at] for episode in episodes for at in episode.sampled_positions]
    return torch.tensor(ids, dtype=torch.long)


class DraftLearner:
    """One replica of the draft in training. `folder` may hold the optimizer to go on with.

    `peak_rate` is the learning rate of a draft that began untrained. The replicas in `group` must
    call each method together, except for `keep` and `skip`.
    """

    def __init__(
        self,
        draft: BaseDraft,
        target: TargetWeights,
        settings: OnlineSettings,
        *,
        temperature: float,
        group: Any,
        folder: Path | None,
        seed: int = 0,
        peak_rate: float | None = None,
    ) -> None:
        self.draft, self._target, self._settings = draft, target, settings
        self._temperature, self._group, self._folder, self._seed = temperature, group, folder, seed
        self._peak_rate = peak_rate
        self.wants_features = settings.time_share > 0
        """Whether the next `update` will use any."""
        self.upkeep_s = 0.0
        """The time that others have spent for the learner since the last `review`."""
        self.data_step: int | None = None
        """The iteration whose data last updated the draft."""
        self.is_placeholder = False
        """Whether the draft only stands in for one that is still to be distilled."""
        self.rollout_ended = Event()
        self._captured_tokens = 0
        self._early_result: UpdateResult | None = None

    def start(self, drafting: Drafting) -> None:
        """Sets up training, for engines that draft this way."""
        self.drafting = drafting
        self._online = OnlineDraft(
            self.draft,
            self._target,
            self._settings,
            drafting=drafting,
            temperature=self._temperature,
            seed=self._seed,
            peak_rate=self._peak_rate,
            group=self._group,
        )
        if self._folder and self._online.resume(self._folder):
            note("The draft's training goes on with its saved optimizer.")

    def replace_placeholder(self, draft: BaseDraft, seen: Iterable[Features], step: int) -> None:
        """Starts anew from a draft that was distilled in iteration `step`, on `seen`."""
        self.draft, self.data_step, self.is_placeholder = draft, step, False
        self.start(self.drafting)
        self._online.remember(seen)

    def keep(self, features: Sequence[Features]) -> None:
        """Adds captured features to the training buffer."""
        self._online.observe(features)
        self._captured_tokens += sum(len(item.sampled) for item in features)

    def skip(self, sampled: Tensor) -> None:
        """Counts sampled tokens that were not captured, for the draft's vocabulary."""
        self._online.count(sampled)

    def _adopt(self, result: UpdateResult, data_step: int) -> UpdateResult:
        if result.published:
            self.draft, self.data_step = self._online.current, data_step
        return result

    def train_during_rollout(self, step: int) -> None:
        """Trains on the data from before iteration `step`, until any replica's `rollout_ended`."""
        if not self._early_result:
            result = self._online.update(until=self.rollout_ended.is_set)
            self._early_result = self._adopt(result, step - 1)

    def update(self, sampled: Tensor, step: int) -> Metrics:
        """Runs any round that is due and not yet done, and returns the `draft/` metrics.

        `sampled` holds the token ids that iteration `step` sampled, for the vocabulary's coverage.
        """
        coverage = self.draft.vocab.coverage(sampled) if len(sampled) else None
        result = self._early_result or self._adopt(self._online.update(), step)
        captured, self._captured_tokens, self._early_result = self._captured_tokens, 0, None
        if result.dropped:
            note(f"{result.dropped} draft updates or sequences were not finite, and were dropped.")
        return {
            "draft/loss": result.loss,
            **{RULE_KEY.format(name): length for name, length in result.by_rule.items()},
            CAPTURED_KEY: captured if self.wants_features else None,
            "draft/vocab_coverage": coverage,
            "draft/updates": result.updates,
            "draft/dropped": result.dropped,
            "draft/remapped_tokens": result.remapped_tokens,
            "draft/train_s": result.seconds,
        }

    def review(self, use: DraftUse) -> bool:
        """Takes the engines' use of the draft after each `update`, and returns `wants_features`."""
        upkeep_s, self.upkeep_s = use.upkeep_s + self.upkeep_s, 0.0
        self.wants_features = self._online.review(replace(use, upkeep_s=upkeep_s))
        return self.wants_features

    def leave_out(self, seconds: float) -> None:
        """Ignores time that was no part of the run, and so earns no training."""
        self._online.budget.leave_out(seconds)

    def save(self, folder: Path) -> None:
        """Saves the draft and its optimizer, unless the draft is a placeholder."""
        if not self.is_placeholder:
            self._online.save(folder)
