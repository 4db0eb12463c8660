"""A session's draft: loaded or distilled, then trained as the policy moves."""

from collections.abc import Sequence
from pathlib import Path

import torch

from draft import Draft, Features, OnlineDraft, VocabMap
from draft.config import DraftConfig
from draft.model import require_trainable
from draft.objective import Recipe
from draft.published.target_folder import TargetFolder
from draft.target import HuggingFaceTarget
from rollout import Trajectory
from sglang_bridge.counts import AcceptCounts
from specroll.config import Config
from specroll.console import note
from specroll.distilling import Distiller, Episode, untrained_for
from specroll.expecting import expected_counts
from specroll.hub import DRAFT_FILES, local_folder
from specroll.packing import Packer


def starting_draft(config: Config, model: Path, target: HuggingFaceTarget) -> Draft:
    """The configured draft, or a placeholder: an engine cannot gain a draft after its start."""
    if config.draft.path:
        draft = Draft.load(local_folder(config.draft.path, DRAFT_FILES), model)
    else:
        # Not the policy's own config: the trainer may hold it in another dtype than engines do.
        shape = DraftConfig.for_target(TargetFolder(model).config, config.draft.vocab_size)
        vocab = VocabMap(torch.arange(shape.draft_vocab_size), shape.vocab_size)
        draft = Draft.untrained(shape, vocab, target.head, config.seed)
    require_trainable(draft.config)
    target.layers_for(draft.config)
    return draft


class SessionDraft:
    def __init__(
        self, draft: Draft, config: Config, target: HuggingFaceTarget, packer: Packer, steps: int
    ) -> None:
        self.steps = steps
        self.layers = target.layers_for(draft.config)
        self.needs_distilling = config.draft.path is None
        self._config = config
        self._target = target
        self._packer = packer
        self._recipe = Recipe(steps, config.rollout.temperature)
        self._data_step: int | None = None
        self._online = self._start(draft)
        if config.draft.path and self._online.resume(local_folder(config.draft.path, DRAFT_FILES)):
            note("The draft's training goes on with its saved optimizer.")

    def _start(self, draft: Draft) -> OnlineDraft:
        return OnlineDraft(
            draft,
            self._target,
            self._config.draft,
            steps=self.steps,
            seed=self._config.seed,
            temperature=self._recipe.temperature,
        )

    @property
    def current(self) -> Draft:
        return self._online.current

    def expect(
        self, prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]]
    ) -> AcceptCounts:
        return expected_counts(
            self._target, self._packer, self.current, self.steps, prompts, replies
        )

    def keep(self, features: list[Features]) -> None:
        self._online.observe(features)

    def distill(self, episodes: Sequence[Episode], step: int) -> None:
        note("No draft was given, so one is distilled from the policy's own episodes.")
        distiller = Distiller(self._config, self._target, self._packer, self._recipe)
        shape, head = self.current.config, self._target.head
        trainer = distiller.trainer_for(untrained_for(episodes, shape, head, self._config.seed))
        distiller.run(episodes, trainer)
        self._online = self._start(trainer.snapshot(self.current.version + 1))
        self._online.remember(distiller.pool)
        self.needs_distilling, self._data_step = False, step

    def update(self, episodes: Sequence[Trajectory], step: int) -> dict[str, float | None]:
        """Returns the `draft/` metrics."""
        sampled = torch.tensor([e.tokens[at] for e in episodes for at in e.sampled_positions])
        coverage = self.current.vocab.coverage(sampled) if episodes else None
        done = self._online.update()
        if done.published:
            self._data_step = step
        if done.dropped:
            note(f"{done.dropped} draft updates or sequences were not finite, and were dropped.")
        return {
            "draft/loss": done.loss,
            "draft/lag": None if self._data_step is None else step - self._data_step,
            "draft/vocab_coverage": coverage,
            "draft/updates": done.updates,
            "draft/dropped": done.dropped,
            "draft/remapped_tokens": done.remapped_tokens,
            "draft/train_s": done.seconds,
        }

    def save(self, folder: Path) -> None:
        if not self.needs_distilling:
            self._online.save(folder)
