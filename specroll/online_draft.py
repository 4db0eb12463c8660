"""The draft over the life of a run: distilled or loaded, then trained as the policy moves."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoConfig

from draft import Draft, DraftError, VocabMap
from draft.config import DraftConfig
from draft.features import FeatureBuffer, Features
from draft.target import Target
from draft.trainer import DraftTrainer
from rollout import Trajectory
from specroll.config import Config
from specroll.console import note, progress
from specroll.hub import local_folder

_WARMUP_SHARE = 0.05


def starting_draft(config: Config, model: Path, target: Target) -> Draft:
    """The configured draft, or a placeholder: an engine cannot gain a draft after its start."""
    if config.draft.path:
        draft = Draft.load(local_folder(config.draft.path))
    else:
        # Not the policy's own config: the trainer may hold it in another dtype than engines do.
        served = AutoConfig.from_pretrained(model).to_dict()
        shape = DraftConfig.for_target(served, config.draft.vocab_size)
        vocab = VocabMap(torch.arange(shape.draft_vocab_size), shape.vocab_size)
        draft = Draft.untrained(shape, vocab, target.head, config.seed)
    target.layers_for(draft.config)
    return draft


def _sampled_tokens(episodes: Sequence[Trajectory]) -> torch.Tensor:
    return torch.tensor([e.tokens[at] for e in episodes for at in e.sampled_positions])


class OnlineDraft:
    def __init__(self, draft: Draft, config: Config, target: Target, steps: int) -> None:
        self.steps = steps
        self.layers = target.layers_for(draft.config)
        self.needs_distilling = config.draft.path is None
        self._config = config
        self._target = target
        self._buffer = FeatureBuffer(config.draft.buffer_mb * 2**20)
        self._has_new_features = False
        self._data_step: int | None = None
        self._restart_from(draft)

    def _restart_from(self, draft: Draft) -> None:
        self.current = draft
        self.trainer = DraftTrainer(
            draft,
            self._target,
            steps=self.steps,
            temperature=self._config.rollout.temperature,
            seed=self._config.seed,
        )

    @property
    def buffer_is_full(self) -> bool:
        return self._buffer.has_overflowed

    def keep(self, features: list[Features]) -> None:
        usable = [item for item in features if len(item.anchors)]
        self._buffer.extend(usable)
        self._has_new_features |= bool(usable)

    def _train(self, description: str, learning_rates: list[float], step: int) -> float | None:
        pool, losses = list(self._buffer.items), []
        with progress(description, len(learning_rates)) as advance:
            for learning_rate in learning_rates:
                losses.append(self.trainer.update(pool, learning_rate))
                advance()
        self.current = self.trainer.publish()
        self._has_new_features, self._data_step = False, step
        finite = [loss for loss in losses if loss is not None]
        if dropped := len(losses) - len(finite):
            note(f"{dropped} of {len(losses)} draft updates were not finite, and were dropped.")
        return fmean(finite) if finite else None

    def distill(self, episodes: Sequence[Trajectory], step: int) -> None:
        """Chooses the vocabulary from `episodes`, whose features are kept, and trains anew."""
        if not self._has_new_features:
            raise DraftError("No turn had two tokens to distil from. Raise max_response_tokens.")
        shape, settings = self.current.config, self._config.draft
        sampled = _sampled_tokens(episodes).bincount(minlength=shape.vocab_size)
        # Policies copy from their prompts, so those tokens rank next.
        read = torch.tensor([token for e in episodes for token in e.tokens])
        counts = 2 * sampled + (read.bincount(minlength=shape.vocab_size) > 0)
        vocab = VocabMap.most_frequent(counts, shape.draft_vocab_size)
        untrained = Draft.untrained(shape, vocab, self._target.head, self._config.seed)
        self._restart_from(replace(untrained, version=self.current.version))

        note(f"No draft was given, so one is distilled from {len(self._buffer.items)} episodes.")
        shares = [(i + 0.5) / settings.distill_updates for i in range(settings.distill_updates)]
        factors = [min(x / _WARMUP_SHARE, (1 - x) / (1 - _WARMUP_SHARE)) for x in shares]
        self._train("Distilling", [settings.distill_learning_rate * f for f in factors], step)
        self.needs_distilling = False

    def update(self, episodes: Sequence[Trajectory], step: int) -> dict[str, float | None]:
        """Trains if features were captured since last time. Returns the `draft/` metrics."""
        coverage = self.current.vocab.coverage(_sampled_tokens(episodes)) if episodes else None
        loss = None
        if self._has_new_features:
            rates = [self._config.draft.learning_rate] * self._config.draft.updates_per_sync
            loss = self._train("Training the draft", rates, step)
        lag = None if self._data_step is None else step - self._data_step
        return {"draft/loss": loss, "draft/lag": lag, "draft/vocab_coverage": coverage}
