"""Distils and trains a session's EAGLE3 draft, on every rank."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from draft import Draft, Features, OnlineDraft, VocabMap
from draft.base import BaseDraft
from draft.drafting import Drafting, LossConfig
from draft.eagle3.config import DraftConfig
from draft.eagle3.model import require_trainable
from draft.kinds import DEFAULT
from draft.training.online import UpdateResult
from rollout import Trajectory
from rollout.metrics import Metrics
from sglang_bridge.counts import AcceptCounts
from specroll.config.settings import Config
from specroll.console import note
from specroll.errors import ConfigError
from specroll.hub import DRAFT_FILES, local_folder
from specroll.monitor.logger import draft_update_metrics
from specroll.storage.checkpoints import Checkpoint
from specroll.trainer.backends import (
    HuggingFacePolicy,
    MegatronPolicy,
    Policy,
    megatron_chunks,
    unwrapped_hugging_face,
)
from specroll.trainer.distill import Distiller, DistillSample, untrained_for
from specroll.trainer.predict_accept import predicted_counts, probe_episodes
from specroll_core.target_folder import TargetFolder


def _placeholder(config: Config, model: Path, policy: nn.Module) -> Draft:
    """Returns an untrained draft to start engines with, since they cannot add a draft later."""
    # Use the checkpoint's config, because the trainer's dtype may differ from the engines'.
    shape = DraftConfig.for_target(TargetFolder(model).config, config.draft.vocab_size)
    vocab = VocabMap(torch.arange(shape.draft_vocab_size), shape.vocab_size)
    return Draft.untrained(shape, vocab, unwrapped_hugging_face(policy).head, config.seed)


class Eagle3Worker:
    """Holds one rank's replica of the draft, and the policy that it learns from.

    All ranks must call each method together, except for `keep` and `skip`.
    """

    def __init__(
        self,
        config: Config,
        policy: nn.Module | Sequence[nn.Module],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._config = config
        model, chunks = local_folder(config.model_name), megatron_chunks(policy)
        self._folder = checkpoint.draft if checkpoint else None
        if config.draft.path and not self._folder:
            self._folder = local_folder(config.draft.path, DRAFT_FILES)
        self.needs_distilling = self._folder is None
        if self._folder:
            self._draft = Draft.load(self._folder, model)
        elif isinstance(policy, nn.Module) and not chunks:
            self._draft = _placeholder(config, model, policy)
        else:
            raise ConfigError(
                "A session distils a draft only from a Hugging Face policy. Make one with "
                "`specroll draft train`, and set draft.path."
            )
        require_trainable(shape := self._draft.config)
        self.policy: Policy
        if isinstance(policy, nn.Module) and not chunks:
            self.policy = HuggingFacePolicy(policy, shape, config)
        else:
            self.policy = MegatronPolicy(chunks, shape, config)
        self._online: OnlineDraft | None = None
        self._captured_tokens = 0
        self.has_captured = False
        """Whether the script has ever called `capture`. If not, the draft is meant to be frozen."""
        self._early_result: UpdateResult | None = None
        self.data_step = checkpoint.manifest.draft_data_step if checkpoint else None

    @property
    def draft(self) -> BaseDraft:
        """The current draft on ranks that train it, and the starting draft on the others."""
        return self._online.current if self._online else self._draft

    def _train_from(self, draft: BaseDraft) -> OnlineDraft:
        config = self._config
        return OnlineDraft(
            draft,
            self.policy.target,
            config.draft,
            drafting=self._drafting,
            seed=config.seed,
            temperature=config.rollout.temperature,
            group=self.policy.replicas,
        )

    def start(self, drafting: Drafting) -> None:
        """Sets up online training, for engines that draft this way."""
        self._drafting = drafting
        if self.policy.learns:
            self._online = self._train_from(self._draft)
            if self._folder and self._online.resume(self._folder):
                note("The draft's training goes on with its saved optimizer.")

    def keep(self, features: list[Features]) -> None:
        """Adds captured features to the draft's training buffer."""
        if self._online:
            self._online.observe(features)
            self._captured_tokens += sum(len(item.sampled) for item in features)

    def skip(self, episodes: Iterable[Trajectory]) -> None:
        """Counts the tokens of episodes that were not captured, for the draft's vocabulary."""
        if self._online:
            sampled = [
                episode.tokens[at] for episode in episodes for at in episode.sampled_positions
            ]
            self._online.count(torch.tensor(sampled, dtype=torch.long))

    def expect(
        self, prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]]
    ) -> AcceptCounts:
        """Predicts the accept counts for an engine's replies to the probe."""
        features = self.policy.features(probe_episodes(prompts, replies))
        if not features:
            return AcceptCounts()
        return predicted_counts(features, self.policy.target, self.draft, self._drafting)

    def distill(self, episodes: Sequence[DistillSample], step: int) -> None:
        """Replaces the placeholder with a draft that is distilled from `episodes`."""
        policy = self.policy
        assert isinstance(policy, HuggingFacePolicy)
        config = self._config
        loss_config = LossConfig(self._drafting, config.rollout.temperature)
        distiller = Distiller(config, policy.target, policy.packer, loss_config, policy.replicas)
        untrained = untrained_for(
            DEFAULT, episodes, self.draft.config, policy.target.head, config.seed
        )
        trainer = distiller.trainer_for(untrained)
        distiller.run(episodes, trainer)
        self._online = self._train_from(trainer.snapshot(self.draft.version + 1))
        self._online.remember(distiller.pool)
        self.needs_distilling, self.data_step = False, step

    def train_until(self, is_over: Callable[[], bool], step: int) -> None:
        """Trains on the features from before iteration `step`, unless that is done already."""
        if self._online and not self._early_result:
            self._early_result = self._note(self._online.update(until=is_over), step - 1)

    def _note(self, result: UpdateResult, data_step: int) -> UpdateResult:
        if result.published:
            self.data_step = data_step
        return result

    def update(self, sampled: Tensor, step: int, rollout_s: float) -> Metrics:
        """Trains the draft, unless it did so during the rollout, and returns the `draft/` metrics.

        `sampled` holds the iteration's sampled token ids, for the vocabulary coverage.
        """
        if self._online is None:
            return {}
        coverage = self.draft.vocab.coverage(sampled) if len(sampled) else None
        result = self._early_result or self._note(self._online.update(rollout_s=rollout_s), step)
        captured, self._captured_tokens, self._early_result = self._captured_tokens, 0, None
        lag = None if self.data_step is None else step - self.data_step
        is_trained = self._config.draft.time_share > 0 and self.has_captured
        return draft_update_metrics(result, coverage, lag, captured if is_trained else None)

    def save(self, folder: Path) -> None:
        """Saves the draft and its optimizer, unless the draft is still the placeholder."""
        if self._online and not self.needs_distilling:
            self._online.save(folder)
