"""Distils a draft from episodes, with forward passes of the policy that are run for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from draft.base import BaseDraft, DraftShape, TrainedKind
from draft.capture.hf import ForwardPass
from draft.features import Features
from draft.training.trainer import DraftTrainer
from rollout import Trajectory
from specroll.config.settings import Config
from specroll.console import note, progress
from specroll.trainer.packing import HuggingFacePacker
from specroll_core.attention import without_cudnn
from specroll_core.errors import DraftError
from specroll_core.masks import TokenMasks
from specroll_core.vocab import VocabMap

_WARMUP_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class DistillSample:
    """An episode as distillation needs it: tokens, sampled positions and their grammar masks."""

    tokens: list[int]
    sampled: Tensor
    masks: TokenMasks

    @classmethod
    def of(cls, trajectory: Trajectory) -> "DistillSample":
        return cls(trajectory.tokens, torch.tensor(trajectory.sampled_positions), trajectory.masks)

    @classmethod
    def unconstrained(cls, tokens: list[int], prompt_length: int) -> "DistillSample":
        """Returns a sample whose whole response was sampled, with no grammar."""
        sampled = torch.arange(prompt_length, len(tokens))
        return cls(tokens, sampled, TokenMasks.unconstrained(len(sampled)))


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Turns off gradients and dropout, and restores each module's mode afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def read_features(
    packer: HuggingFacePacker, layers: Sequence[int], episodes: Sequence[DistillSample]
) -> list[Features]:
    """Runs the target on `episodes` in one forward pass, and returns the features of each."""
    target = packer.target
    packed = packer.pack([e.tokens for e in episodes], [e.sampled for e in episodes])
    passes: list[ForwardPass] = []
    inputs = packed.inputs | {"logits_to_keep": 1}  # the teacher needs no logits
    with inference(target.model), without_cudnn(), target.capture(layers, passes.append):
        target.model(**inputs)
    each = zip(packed.rows, episodes, strict=True)
    return [passes[0].features(rows, episode.sampled, episode.masks) for rows, episode in each]


def untrained_for(
    kind: TrainedKind, episodes: Sequence[DistillSample], shape: DraftShape, head: Tensor, seed: int
) -> BaseDraft:
    """Returns an untrained draft whose vocabulary has the commonest tokens of `episodes`."""
    counts = torch.zeros(shape.vocab_size, dtype=torch.long)
    seen = torch.zeros(shape.vocab_size, dtype=torch.bool)
    for episode in episodes:
        tokens = torch.tensor(episode.tokens)
        counts += tokens[episode.sampled].bincount(minlength=shape.vocab_size)
        seen[tokens] = True
    # Policies copy from their prompts, so those tokens rank next.
    vocab = VocabMap.most_frequent(2 * counts + seen, shape.draft_vocab_size)
    return kind.draft.untrained(shape, vocab, head, seed)


def learning_rates(peak: float, updates: int) -> list[float]:
    """Returns the learning rate of each update: a linear warm-up to `peak`, then a linear decay."""
    shares = ((index + 0.5) / updates for index in range(updates))
    return [peak * min(x / _WARMUP_SHARE, (1 - x) / (1 - _WARMUP_SHARE)) for x in shares]


class Distiller:
    """Trains a draft offline on a fixed set of episodes.

    Features are read one bufferful at a time, and each bufferful gets its share of the updates.
    The trainer's ranks divide the episodes among them, and must make the same calls.
    """

    def __init__(self, config: Config, packer: HuggingFacePacker, trainer: DraftTrainer) -> None:
        self._config = config
        self._packer = packer
        self._trainer = trainer
        self.pool: list[Features] = []
        self.losses: list[float | None] = []

    def _train(self, rates: list[float], share: float) -> None:
        has_data = self._trainer.replicas.any(bool(self.pool))
        due = rates[len(self.losses) : round(share * len(rates))] if has_data else []
        with progress("Distilling", len(due)) as advance:
            for rate in due:
                self.losses.append(self._trainer.update(self._trainer.choose(self.pool), rate))
                advance()

    def share_of(self, episodes: Sequence[DistillSample]) -> Sequence[DistillSample]:
        """Returns this rank's episodes. A few repeat, so that all ranks make as many passes."""
        group = self._trainer.replicas.group
        if group is None:
            return episodes
        size = group.size()
        even = list(islice(cycle(episodes), -(-len(episodes) // size) * size))
        return even[group.rank() :: size]

    def features(self, episodes: Sequence[DistillSample]) -> list[Features]:
        """Returns the features of those `episodes` that have a position to draft from."""
        layers = self._packer.target.layers_for(self._trainer.config)
        found = read_features(self._packer, layers, episodes)
        return [item for item in found if len(item.anchors)]

    def run(self, episodes: Sequence[DistillSample]) -> None:
        """Makes `draft.distill_updates` updates, and raises if none of them was finite."""
        settings = self._config.draft
        rates = learning_rates(settings.distill_learning_rate, settings.updates_to_distill)
        train, longest = self._config.train, max((len(e.tokens) for e in episodes), default=1)
        size = max(1, min(train.micro_batch, train.max_tokens_per_gpu // longest))
        episodes = self.share_of(episodes)
        parts = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        done = 0
        while done < len(parts):
            self.pool = []
            with progress("Reading hidden states", len(parts)) as advance:
                advance(done)
                while done < len(parts) and self._trainer.replicas.all(
                    sum(item.nbytes for item in self.pool) < settings.buffer_mb * 2**20
                ):
                    self.pool += self.features(parts[done])
                    done += 1
                    advance()
            self._packer.target.gather_weights()
            self._train(rates, done / len(parts))
        if not self.losses:
            raise DraftError("No turn had two tokens to distil from. Raise max_response_tokens.")
        if (dropped := self.losses.count(None)) == len(self.losses):
            raise DraftError("No draft update was finite. Check the target's weights and dtype.")
        if dropped:
            note(
                f"{dropped} of {len(self.losses)} draft updates were not finite, and were dropped."
            )
