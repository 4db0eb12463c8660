"""A draft and its vocabulary map as one value, and the folder that stock SGLang loads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from draft.atomic import atomic_file
from draft.eagle3.config import HEAD, DraftConfig
from draft.eagle3.formats.findings import Severity
from draft.eagle3.formats.inspection import Inspection, inspect
from draft.eagle3.formats.target_folder import TargetFolder
from draft.eagle3.model import Eagle3
from draft.errors import DraftError
from draft.vocab import VocabMap
from draft.weight_files import write_atomically

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True, eq=False)
class Draft:
    """Never changed in place: training makes a new one with a higher version."""

    config: DraftConfig
    weights: Mapping[str, Tensor]
    vocab: VocabMap
    version: int = 0

    def __post_init__(self) -> None:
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
        """Random weights, except that the head starts from the target's rows."""
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            weights = dict(Eagle3(config).state_dict())
        if not config.has_own_embedding:  # otherwise its hidden size differs from the target's
            weights[HEAD] = target_head.detach()[vocab.token_ids].float().cpu()
        return cls(config, weights, vocab)

    def tensors(self) -> dict[str, Tensor]:
        """All that an engine holds of this draft: the weights, and the map with them."""
        return {**self.weights, "d2t": self.vocab.d2t}

    def save(self, folder: str | Path) -> None:
        """Each file is replaced atomically, and weights, map and version are in the same one."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_file(folder / _CONFIG) as partial:
            partial.write_text(json.dumps(self.config.to_json(), indent=2) + "\n")
        metadata = {"format": "pt", "draft_version": str(self.version)}
        write_atomically(folder / _WEIGHTS, self.tensors() | {"t2d": self.vocab.t2d}, metadata)

    @classmethod
    def load(cls, folder: str | Path, model: str | Path | None = None) -> "Draft":
        """Reads any published layout, and repairs what the tensors leave in no doubt.

        With `model`, the target's folder, the draft is checked against that, and takes its dtype
        and context length, and its head if the draft has none.
        """
        folder, target = Path(folder), TargetFolder(Path(model)) if model is not None else None
        return repaired(inspect(folder, target), folder, target)


def repaired(found: Inspection, folder: Path, target: TargetFolder | None) -> Draft:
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
