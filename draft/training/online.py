"""Trains the draft during an RL run, and decides which version the engines should serve.

A round is one call of `OnlineDraft.update`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor

from draft.accept import GREEDY, REJECTION, rule_for
from draft.base import BaseDraft, TargetWeights
from draft.drafting import Drafting, LossConfig
from draft.features import FeatureBuffer, Features
from draft.training import state as training_state
from draft.training.schedule import DraftUse, Payback, Round, TimeBudget
from draft.training.trainer import SEQUENCES_PER_UPDATE, DraftTrainer, Score
from specroll_core.errors import DraftError

_HELD_OUT_SHARE = 0.25
_COUNT_DECAY = 0.7
_MIN_COVERAGE_GAIN = 0.005
# A candidate that is a little worse is usually noise, and training goes on from it.
_DIVERGED_SHARE = 0.8
# The updates over which a new network's learning rate rises to its peak, and then falls.
_WARM_UP_UPDATES, _NEW_UPDATES = 16, 2000
_UPDATES_AS_NEW = "updates_as_new"


class OnlineSettings(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The settings for training a draft during an RL run.

    Attributes:
        learning_rate: The learning rate of AdamW.
        time_share: The time to train, as a share of the time between rounds. 0 freezes the draft.
        payback_iterations: The number of iterations within which a round's time must come back as
            shorter rollouts. Training pauses while it does not.
        max_updates: The most optimizer steps in one round.
        good_acceptance: A draft that has this share of its tokens accepted is not trained.
        min_coverage: If the draft's vocabulary covers less than this share of the sampled tokens,
            it is selected again. 0 keeps it fixed.
        buffer_mb: The host memory for features, in MiB. The oldest are evicted first.
    """

    learning_rate: float = Field(default=5e-5, gt=0)
    time_share: float = Field(default=0.1, ge=0)
    payback_iterations: PositiveInt = 20
    max_updates: PositiveInt = 256
    good_acceptance: float = Field(default=0.85, gt=0, le=1)
    min_coverage: float = Field(default=0.98, ge=0, le=1)
    buffer_mb: PositiveInt = 4096

    @property
    def capture_bytes(self) -> int:
        """The memory for one iteration's features, which leaves room for those of the last."""
        return self.buffer_mb * 2**20 // 2


@dataclass(frozen=True)
class UpdateResult:
    """The outcome of one `OnlineDraft.update`."""

    loss: float | None = None
    """The loss of the now current draft on held-out tokens. None if nothing was scored."""
    accept_length: float | None = None
    """The accept length of that draft on the same tokens."""
    updates: int = 0
    """The number of optimizer steps taken."""
    dropped: int = 0
    """The number of updates and sequences that were dropped for not being finite."""
    published: bool = False
    """Whether `OnlineDraft.current` was replaced."""
    remapped_tokens: int = 0
    """The number of tokens that entered the vocabulary of `OnlineDraft.current`."""
    seconds: float = 0.0
    """The duration of the round."""
    by_rule: dict[str, float] = field(default_factory=dict)
    """`accept_length` as it would be under each rule of acceptance, by the rule's name."""

    @property
    def greedy_accept_length(self) -> float | None:
        return self.by_rule.get(GREEDY.name)

    @property
    def rejection_accept_length(self) -> float | None:
        return self.by_rule.get(REJECTION.name)


def _has_diverged(served: Score, candidate: Score) -> bool:
    return candidate.accept_length - 1 < _DIVERGED_SHARE * (served.accept_length - 1)


def _prompt_of(features: Features) -> tuple[int, ...]:
    return tuple(features.tokens[: features.sampled[0]].tolist())


def _split(fresh: list[Features]) -> tuple[list[Features], list[Features]]:
    """Returns the sequences to train on, and those to hold out, which are the last ones.

    A gain on a prompt that was trained on would not last, so the two share none if they can.
    """
    first_held = len(fresh) - math.ceil(len(fresh) * _HELD_OUT_SHARE)
    recent, held_out = fresh[:first_held], fresh[first_held:]
    prompts = set(map(_prompt_of, held_out))
    return [item for item in recent if _prompt_of(item) not in prompts] or recent, held_out


class OnlineDraft:
    """Trains a draft on the policy's latest features, within a time budget.

    In each iteration, pass the features to `observe`, call `update` once, and serve `current`.
    If you then call `review`, it prices training better, and says when no features are needed.

    Args:
        draft: The draft to start from.
        target: An object with the target's `embedding` and `head`, on the device to train on.
        settings: The training settings. None uses the defaults.
        steps: The engines' draft steps.
        topk: The branches that each of those steps keeps. Above 1, the engines draft a tree.
        draft_tokens: The tokens of such a tree that the engines verify.
        rejection_sampling: Whether the engines use rejection sampling. By default a chain does.
        lookup: Whether the engines mix lookup into a chain.
        drafting: Those five as one value, which replaces them.
        temperature: The policy's sampling temperature.
        seed: The seed for choosing sequences and positions to train on.
        peak_rate: For an untrained draft, the learning rate of its first updates. It falls to that
            of `settings` as the draft learns.
        group: A data-parallel process group. Each rank then observes different data, and `update`,
            `review`, `save` and `resume` are collective.

    Attributes:
        current: The draft that the engines should serve.

    Raises:
        DraftError: SGLang cannot draft that way, `temperature` is not above 0, or the draft's
            architecture cannot be trained.
    """

    def __init__(
        self,
        draft: BaseDraft,
        target: TargetWeights,
        settings: OnlineSettings | None = None,
        *,
        steps: int = 3,
        topk: int = 1,
        draft_tokens: int | None = None,
        rejection_sampling: bool | None = None,
        lookup: bool = True,
        drafting: Drafting | None = None,
        temperature: float = 1.0,
        seed: int = 0,
        peak_rate: float | None = None,
        group: Any = None,
    ) -> None:
        if not temperature > 0:
            raise DraftError("`temperature` must be above 0.")
        rejects = topk == 1 if rejection_sampling is None else rejection_sampling
        rule = rule_for(rejects, couples=topk > 1)
        drafting = drafting or Drafting(steps, topk, draft_tokens, rule, lookup and topk == 1)
        self.current = draft
        self._settings = settings or OnlineSettings()
        self._steps = drafting.steps
        self._trainer = DraftTrainer(
            draft, target, LossConfig(drafting, temperature), seed=seed, group=group
        )
        self._replicas = self._trainer.replicas
        self._buffer = FeatureBuffer(self._settings.buffer_mb * 2**20)
        share = self._settings.time_share
        self.budget = TimeBudget(share)
        self._payback = Payback(self._settings.payback_iterations, share, self._steps)
        self._peak_rate, self._payback.is_new = peak_rate, peak_rate is not None
        self._updates = 0
        self._is_due: bool | None = share > 0
        """Whether the next `update` runs a round. None until the last one has been reviewed."""
        self._counts = torch.zeros(draft.config.vocab_size)
        self._unobserved = torch.zeros_like(self._counts)
        self._fresh = 0
        self._not_finite = 0

    def observe(self, features: Iterable[Features]) -> None:
        """Buffers new sequences for the next `update`. Any not finite are dropped and counted."""
        for item in features:
            if item.is_finite:
                self._fresh += self._buffer.add(item)
            else:
                self._not_finite += 1

    def count(self, tokens: Tensor) -> None:
        """Counts the sampled token ids of sequences that are not observed, for the vocabulary."""
        self._unobserved += tokens.cpu().bincount(minlength=len(self._counts))

    def remember(self, features: Iterable[Features]) -> None:
        """Adds sequences on which `current` was already trained. Call it before `observe`.

        They are used for training only, because they are no fair test of the draft.
        """
        for item in features:
            self._buffer.add(item)

    def _count(self, sequences: Sequence[Features]) -> Tensor:
        """Returns how often each token was sampled, summed over all replicas."""
        counts = torch.zeros_like(self._counts)
        for features in sequences:
            counts += features.tokens[features.sampled].bincount(minlength=len(counts))
        return self._replicas.sum(counts)

    def _update_vocabulary(self, latest_counts: Tensor) -> None:
        """Selects the vocabulary again if its coverage is low and a new one covers more."""
        vocab = self._trainer.vocab
        covered = latest_counts[vocab.token_ids].sum()
        if covered >= self._settings.min_coverage * latest_counts.sum():
            return
        better = vocab.reselected(self._counts)
        gain = self._counts[better.token_ids].sum() - self._counts[vocab.token_ids].sum()
        if gain > _MIN_COVERAGE_GAIN * self._counts.sum():
            self._trainer.remap(better)

    def _learning_rate(self) -> float:
        rate = self._settings.learning_rate
        if self._peak_rate:
            rate = max(rate, self._peak_rate * (1 - self._updates / _NEW_UPDATES))
            rate *= min(1, (self._updates + 1) / _WARM_UP_UPDATES)
        return rate

    def _train(
        self, recent: list[Features], older: list[Features], is_over: Callable[[], bool]
    ) -> list[float | None]:
        """Trains until `is_over` holds on any rank, and returns each update's loss."""
        losses: list[float | None] = []
        while len(losses) < self._settings.max_updates:
            if losses and self._replicas.any(is_over()):
                break
            # Take at least half from the latest iteration, however much older data there is.
            chosen = self._trainer.choose(recent, SEQUENCES_PER_UPDATE // 2)
            others = [item for item in recent + older if item not in chosen]
            chosen += self._trainer.choose(others, SEQUENCES_PER_UPDATE - len(chosen))
            losses.append(self._trainer.update(chosen, self._learning_rate()))
            self._updates += 1
        return losses

    def _select_draft(
        self, served: Score, candidate: Score, losses: list[float | None]
    ) -> UpdateResult:
        """Publishes the trained weights if they are no worse, or discards them if diverged."""
        dropped, before = losses.count(None), self.current
        publish = dropped < len(losses) and candidate.accept_length >= served.accept_length
        if publish:
            self.current = self._trainer.snapshot(before.version + 1)
        elif _has_diverged(served, candidate):
            self._trainer.return_to(before)
        return UpdateResult(
            **asdict(candidate if publish else served),
            updates=len(losses) - dropped,
            dropped=dropped,
            published=publish,
            remapped_tokens=int((before.vocab.rows_of(self.current.vocab.token_ids) < 0).sum()),
        )

    def _run_round(
        self,
        held_out: list[Features],
        recent: list[Features],
        older: list[Features],
        latest_counts: Tensor,
        until: Callable[[], bool] | None,
    ) -> tuple[UpdateResult, Round]:
        """Scores the current draft, and trains it unless it is good enough."""
        budget, left_s = self.budget, self.budget.left_s
        served = self._trainer.score(held_out, self.current)
        length, scoring_s = served.accept_length, left_s - budget.left_s
        is_good = length - 1 >= self._settings.good_acceptance * self._steps
        if is_good or not self._replicas.any(bool(recent or older)):
            return UpdateResult(**asdict(served)), Round(length, length, scoring_s)
        self._update_vocabulary(latest_counts)
        start_s = budget.left_s
        # At least as long as the two scores, which would otherwise take most of the round.
        stop_s = start_s - max(2 * scoring_s, min(start_s - scoring_s, self._payback.training_s))
        losses = self._train(recent, older, until or (lambda: budget.left_s <= stop_s))
        training_s = start_s - budget.left_s
        candidate = self._trainer.score(held_out)
        result = self._select_draft(served, candidate, losses)
        # What has been discarded is no loss for later rounds to make up.
        reached = length if _has_diverged(served, candidate) else candidate.accept_length
        return result, Round(length, reached, left_s - budget.left_s - training_s, training_s)

    def review(self, use: DraftUse) -> bool:
        """Takes an iteration's use of the draft, after its `update`.

        Returns:
            Whether the next `update` will run a round. If not, it needs no features.
        """
        self._payback.settle(use)
        self._is_due = self._replicas.all(self.budget.is_open and self._payback.is_due)
        return self._is_due

    def update(
        self, *, rollout_s: float | None = None, until: Callable[[], bool] | None = None
    ) -> UpdateResult:
        """Runs a round if one is due: trains, and replaces `current` if the result is no worse.

        The two are compared on the last quarter of the newly observed sequences, which is held out
        until the next round.

        Args:
            rollout_s: Without `review`, the seconds of the last rollout that a better draft would
                shorten. By default, all the time between rounds.
            until: For a round on idle hardware, which costs nothing: a function that returns true
                once the round should end. It replaces the time budget.
        """
        if until:
            self._is_due = self._settings.time_share > 0
        elif self._is_due is None:
            self.review(DraftUse(rollout_s or self.budget.idle_s))
        items = list(self._buffer.items)
        first_fresh = max(0, len(items) - self._fresh)
        older, fresh = items[:first_fresh], items[first_fresh:]
        recent, held_out = _split(fresh)
        result = UpdateResult()
        with self.budget.spending(is_free=bool(until)):
            self._payback.earn(self.budget.idle_s)
            counts = self._count(fresh) + self._replicas.sum(self._unobserved)
            self._unobserved.zero_()
            held_out_counts = self._count(held_out)
            self._counts = _COUNT_DECAY * self._counts + counts - held_out_counts
            if self._is_due and self._replicas.any(bool(held_out)):
                result, done = self._run_round(held_out, recent, older, counts, until)
                if not until:
                    self._payback.record(done)
            self._counts += held_out_counts
            not_finite = int(self._replicas.sum(torch.tensor(self._not_finite)))
        self._fresh, self._not_finite, self._is_due = 0, 0, None
        return replace(
            result, dropped=result.dropped + not_finite, seconds=self.budget.last_spent_s
        )

    def save(self, folder: str | Path) -> None:
        """Saves `current`, and the weights in training with their optimizer state.

        Only the first rank writes, and the others wait for it. Stock SGLang can then load `folder`
        as a draft.

        Raises:
            OSError: A file cannot be written.
        """
        try:
            if self._replicas.is_first:
                self.current.save(folder)
                state = self._trainer.state() | {"counts": self._counts}
                if self._peak_rate:
                    state[_UPDATES_AS_NEW] = torch.tensor(self._updates)
                training_state.save(Path(folder), self.current.version, state)
        finally:
            self._replicas.all(True)  # a barrier, so that no rank reads it before it is written

    def resume(self, folder: str | Path) -> bool:
        """Restores the training state that `save` wrote to the folder that `current` came from.

        Returns:
            Whether the folder has a training state for this version of the draft.

        Raises:
            DraftError: The state cannot be read, or only some ranks find it.
        """

        def restore(state: dict[str, Tensor]) -> None:
            self._trainer.load_state(state)
            if "counts" in state:  # offline distillation saves none
                self._counts.copy_(state["counts"])
            self._updates = int(state.get(_UPDATES_AS_NEW, _NEW_UPDATES))
            self._payback.is_new &= self._updates < _NEW_UPDATES

        found = training_state.load(Path(folder), self.current.version, restore)
        if self._replicas.any(found) != self._replicas.all(found):
            raise DraftError(f"Only some ranks find the state in {folder}. Use a shared folder.")
        return found
