"""What a kind of draft provides. Capture, training and the launchers know drafts only by this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn

from draft.drafting import Drafting, LossConfig
from draft.features import Features
from specroll_core.errors import DraftError
from specroll_core.target_folder import TargetFolder
from specroll_core.vocab import VocabMap


class TargetWeights(Protocol):
    """The target's embedding and head, which draft training reads.

    Both are unsharded [vocabulary, hidden] matrices, on the device where the draft is to train.
    """

    @property
    def embedding(self) -> Tensor: ...

    @property
    def head(self) -> Tensor: ...


class DraftShape(BaseModel, frozen=True, allow_inf_nan=False):
    """A draft's architecture."""

    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt
    target_hidden_size: PositiveInt

    @classmethod
    @abstractmethod
    def for_target(cls, target: dict[str, Any], draft_vocab_size: int) -> Self:
        """Returns the shape of a new draft, given its target's Hugging Face config."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Returns the content of `config.json` for SGLang."""

    @abstractmethod
    def captured_layers(self, target_depth: int) -> tuple[int, ...]:
        """Returns the layers whose inputs SGLang feeds this draft, in a target of that depth."""

    def obstacle_to_splitting(self, ranks: int) -> str | None:
        """Returns why SGLang cannot split the draft between this many tensor-parallel ranks."""
        return None

    def layers_in(self, vocab_size: int, hidden_size: int, depth: int) -> tuple[int, ...]:
        """Checks that the draft fits a target of these sizes, and returns `captured_layers`."""
        if (self.vocab_size, self.target_hidden_size) != (vocab_size, hidden_size):
            raise DraftError(
                f"The draft is for a target with {self.vocab_size} tokens and width "
                f"{self.target_hidden_size}, but this one has {vocab_size} and {hidden_size}. "
                "Use a draft made for it, or make one with `specroll draft train`."
            )
        return self.captured_layers(depth)


class Objective(Protocol):
    """A draft's network beside the target as it is now. Drafting starts at ascending `anchors`."""

    def backward(self, features: Features, anchors: Tensor) -> Tensor:
        """Accumulates the weighted loss's gradient, and returns [loss, sum of weights]."""

    def measure(self, features: Features, anchors: Tensor) -> tuple[dict[str, list[float]], Tensor]:
        """Returns the `accept_histogram` of each rule by name, and the first token's losses."""

    def accept_histogram(self, features: Features, anchors: Tensor) -> list[float]:
        """Returns the verify steps by their accepted draft tokens, under the engines' own rule."""

    def remap(self, vocab: VocabMap, optimizer: torch.optim.Optimizer) -> None:
        """Switches the network and its optimizer to another vocabulary of the same size."""


@dataclass(frozen=True, eq=False)
class BaseDraft(ABC):
    """A draft with weights of its own, as one versioned value that is never changed in place."""

    algorithm: ClassVar[str]
    """SGLang's algorithm for it."""
    config: DraftShape
    weights: Mapping[str, Tensor]
    """The state dict of `network`."""
    vocab: VocabMap
    version: int = 0

    @classmethod
    @abstractmethod
    def load(cls, folder: str | Path, model: str | Path | None = None) -> Self:
        """Reads a draft, and checks it against the target in `model`."""

    @classmethod
    def shape_in(cls, folder: Path) -> DraftShape | None:
        """Returns a saved draft's shape. A kind may find it without reading the weights."""
        return cls.load(folder).config

    @classmethod
    @abstractmethod
    def untrained(cls, config: Any, vocab: VocabMap, target_head: Tensor, seed: int = 0) -> Self:
        """Creates a draft of the shape `config`."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Returns all the tensors that an engine holds of it."""

    @abstractmethod
    def save(self, folder: str | Path) -> None:
        """Writes it for stock SGLang, and for `load`."""

    def require_trainable(self) -> None:  # noqa: B027
        """Raises `DraftError` if it can only be served and pushed."""

    @abstractmethod
    def network(self, device: torch.device, *, copy: bool) -> nn.Module:
        """Builds its float32 network. Without `copy`, that may share the memory of `weights`."""

    @staticmethod
    @abstractmethod
    def objective(
        model: Any, vocab: VocabMap, target: TargetWeights, loss_config: LossConfig
    ) -> Objective:
        """Returns the loss and the replay of a `model` from `network`, which now scores `vocab`."""

    def replay(self, target: TargetWeights, loss_config: LossConfig) -> Objective:
        """Returns an objective for measuring this draft. It shares the weights: don't train it."""
        network = self.network(target.head.device, copy=False)
        return self.objective(network, self.vocab, target, loss_config)


class DraftKind:
    """One value of the setting `draft.kind`."""

    name: str
    title: str
    weights: Literal["own", "in_target", "none"]
    algorithms: tuple[str, ...] = ()
    """SGLang's names for its algorithm. Engines are started with the first."""
    adapts_steps = False
    """Whether engines may choose the number of its steps."""

    def obstacle(self, target: TargetFolder) -> str | None:
        """Returns why engines cannot speculate this way for `target`, if they cannot."""
        return None

    @property
    def takes_proposals(self) -> bool:
        """Whether SGLang's EAGLE worker runs it, whose chains the plugin drafts."""
        return not {"EAGLE", "EAGLE3"}.isdisjoint(self.algorithms)

    def server_args(self, drafting: Drafting, folder: Path | None) -> dict[str, object]:
        """Returns SGLang's arguments for it, by their names in Python. A switch is `True`."""
        if not self.algorithms:
            return {}
        args: dict[str, object] = {"speculative_algorithm": self.algorithms[0]}
        if self.weights == "own":
            args["speculative_draft_model_path"] = folder
            args["speculative_draft_model_quantization"] = "unquant"  # or it follows the target's
        return args | {
            "speculative_num_steps": drafting.steps,
            "speculative_eagle_topk": drafting.topk,
            "speculative_num_draft_tokens": drafting.verified_tokens,
            **self.proposal_args(drafting),
        }

    def proposal_args(self, drafting: Drafting) -> dict[str, object]:
        """Returns those of the arguments that choose the rule, and turn lookup off."""
        args = drafting.rule.server_args()
        if self.takes_proposals and drafting.topk == 1 and not drafting.lookup:
            args["speculative_ngram_max_trie_depth"] = 0  # under EAGLE, only the plugin reads it
        return args


class TrainedKind(DraftKind):
    """A kind with weights of its own, which specroll distils, trains and pushes."""

    weights = "own"
    shape: type[DraftShape]
    draft: type[BaseDraft]
