"""Defines `Draft`, a draft's weights and vocabulary map, and saves it for stock SGLang."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from draft.base import BaseDraft
from draft.eagle3.config import DraftConfig
from draft.eagle3.formats.findings import Severity
from draft.eagle3.formats.inspection import Inspection, inspect
from draft.eagle3.loss import Eagle3Objective
from draft.eagle3.model import Eagle3
from draft.eagle3.rope import SCALINGS, Rope
from specroll_core.atomic import atomic_file
from specroll_core.errors import DraftError
from specroll_core.model_config import HEAD
from specroll_core.proposal import GATE_TENSOR, default_gate
from specroll_core.target_folder import TargetFolder
from specroll_core.vocab import VocabMap
from specroll_core.weight_files import write_atomically

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True, eq=False)
class Draft(BaseDraft):
    """An EAGLE3 draft's config, weights and vocabulary map, as one versioned value.

    It is never changed in place: training makes a new one with a higher version.

    Attributes:
        config: The architecture.
        weights: The network's tensors, by their names in a checkpoint. The gate may be left out.
        vocab: The target token of each row of the draft's head.
        version: A number that rises each time training publishes a draft.

    Raises:
        DraftError: A tensor is missing or unknown, or its shape does not match `config`.
    """

    algorithm = "EAGLE3"
    objective = staticmethod(Eagle3Objective)
    config: DraftConfig

    def __post_init__(self) -> None:
        if GATE_TENSOR not in self.weights:
            object.__setattr__(self, "weights", {**self.weights, GATE_TENSOR: default_gate()})
        expected = Eagle3.shapes(self.config) | {"d2t": (self.config.draft_vocab_size,)}
        found = {name: tuple(tensor.shape) for name, tensor in self.tensors().items()}
        for name in sorted(expected.keys() | found.keys()):
            if name not in found or name not in expected:
                raise DraftError(f"{name} is {'missing' if name in expected else 'unknown'}")
            if found[name] != expected[name]:
                raise DraftError(f"{name} has shape {found[name]}, not {expected[name]}")

    @classmethod
    def untrained(
        cls, config: DraftConfig, vocab: VocabMap, target_head: Tensor, seed: int = 0
    ) -> "Draft":
        """Creates random weights, and leaves the global random state unchanged.

        The head is copied from the target's rows, unless their hidden sizes differ.
        """
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            weights = dict(Eagle3(config).attend_to_own_token().state_dict())
        if not config.has_own_embedding:  # otherwise its hidden size differs from the target's
            weights[HEAD] = target_head.detach()[vocab.token_ids].float().cpu()
        return cls(config, weights, vocab)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the weights by name, with the vocabulary map as `d2t`."""
        return {**self.weights, "d2t": self.vocab.d2t}

    def save(self, folder: str | Path) -> None:
        """Writes `config.json` and `model.safetensors`, which stock SGLang can load.

        Each file is replaced atomically. The weights, map and version are in the same file, so they
        always match. `folder` is created if necessary.

        Raises:
            OSError: A file cannot be written.
        """
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_file(folder / _CONFIG) as partial:
            partial.write_text(json.dumps(self.config.to_json(), indent=2) + "\n")
        metadata = {"format": "pt", "draft_version": str(self.version)}
        write_atomically(folder / _WEIGHTS, self.tensors() | {"t2d": self.vocab.t2d}, metadata)

    @classmethod
    def load(cls, folder: str | Path, model: str | Path | None = None) -> "Draft":
        """Copies a draft in any published layout into memory, and repairs what has one clear fix.

        Args:
            folder: The draft's folder.
            model: The target's folder. If given, the draft is checked against the target. It takes
                the target's dtype, its context length if that is longer, and its head if the draft
                has none.

        Raises:
            DraftError: A folder cannot be read, the draft has a fault that cannot be repaired, or
                it uses the target's head and `model` is not given.
        """
        folder, target = Path(folder), TargetFolder(Path(model)) if model is not None else None
        return draft_from_inspection(inspect(folder, target), folder, target)

    @classmethod
    def shape_in(cls, folder: Path) -> DraftConfig | None:
        return inspect(folder, None).config

    def require_trainable(self) -> None:
        has_several = self.config.num_hidden_layers > 1
        rope = (self.config.rope_scaling or {}).get("rope_type")
        if has_several or rope not in (None, *SCALINGS):
            part = "several layers" if has_several else f"{rope} RoPE"
            raise DraftError(
                f"A draft with {part} can be served and pushed, but not trained. Use another, or "
                "make one with `specroll draft train`."
            )

    def network(self, device: torch.device, *, copy: bool) -> Eagle3:
        self.require_trainable()
        with torch.device("meta"):
            model = Eagle3(self.config)
        placed = {name: t.to(device, torch.float32, copy=copy) for name, t in self.weights.items()}
        model.load_state_dict(placed, assign=True)
        model.rope = Rope(self.config, device)
        return model


def draft_from_inspection(found: Inspection, folder: Path, target: TargetFolder | None) -> Draft:
    """Builds a `Draft` from an inspection of `folder`. Raises `DraftError` on a fatal finding."""
    if faults := found.findings.of(Severity.FATAL):
        raise DraftError("\n  ".join([f"Cannot use the draft in {folder}:", *map(str, faults)]))
    assert found.config
    assert found.weights
    assert found.token_ids is not None
    config = found.config
    # Copy the tensors, because the mapped file may be replaced or overwritten.
    weights = {name: t.clone() for name, t in found.weights.items()}
    if HEAD not in weights:
        if target is None:
            raise DraftError(f"The draft in {folder} uses its target's head. Give the model too.")
        weights[HEAD] = (target.embedding if found.is_tied else target.head).clone()
    if target:
        config = config.model_copy(update={"dtype": target.dtype or "float32"})
    if target and found.context < target.context:
        config = config.with_context(target.context)
    return Draft(config, weights, VocabMap(found.token_ids, config.vocab_size), _version(folder))


def _version(folder: Path) -> int:
    if not (folder / _WEIGHTS).exists():
        return 0
    with safe_open(folder / _WEIGHTS, "pt") as file:
        version = (file.metadata() or {}).get("draft_version", "")
    return int(version) if version.isdecimal() else 0
