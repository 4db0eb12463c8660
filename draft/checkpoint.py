"""A draft and its vocabulary map as one value, and the folder that stock SGLang loads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draft.config import DraftConfig
from draft.errors import DraftError
from draft.model import Eagle3
from draft.vocab import VocabMap

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True, eq=False)
class Draft:
    """Never changed in place: training makes a new one with a higher version."""

    config: DraftConfig
    weights: Mapping[str, Tensor]
    vocab: VocabMap
    version: int = 0

    def __post_init__(self) -> None:
        with torch.device("meta"):
            expected = {name: t.shape for name, t in Eagle3(self.config).state_dict().items()}
        expected["d2t"] = torch.Size([self.config.draft_vocab_size])
        found = {name: tensor.shape for name, tensor in self.tensors().items()}
        for name in sorted(expected.keys() | found.keys()):
            if name not in found or name not in expected:
                raise DraftError(f"{name} is {'missing' if name in expected else 'unknown'}")
            if found[name] != expected[name]:
                raise DraftError(
                    f"{name} has shape {tuple(found[name])}, not {tuple(expected[name])}"
                )

    @classmethod
    def untrained(
        cls, config: DraftConfig, vocab: VocabMap, target_head: Tensor, seed: int = 0
    ) -> "Draft":
        """Random weights, except that the head starts from the target's rows."""
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            weights = dict(Eagle3(config).state_dict())
        weights["lm_head.weight"] = target_head.detach()[vocab.token_ids].float().cpu()
        return cls(config, weights, vocab)

    def tensors(self) -> dict[str, Tensor]:
        """All that an engine holds of this draft: the weights, and the map with them."""
        return {**self.weights, "d2t": self.vocab.d2t}

    def save(self, folder: str | Path) -> None:
        """Each file is replaced atomically, and weights, map and version are in the same one."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / ".partial"
        partial.write_text(json.dumps(self.config.to_json(), indent=2) + "\n")
        partial.replace(folder / _CONFIG)
        metadata = {"format": "pt", "draft_version": str(self.version)}
        save_file(self.tensors() | {"t2d": self.vocab.t2d}, partial, metadata)
        partial.replace(folder / _WEIGHTS)

    @classmethod
    def load(cls, folder: str | Path) -> "Draft":
        folder = Path(folder)
        try:
            raw = json.loads((folder / _CONFIG).read_bytes())
            if not isinstance(raw, dict):
                raise DraftError(f"{_CONFIG} is not a JSON object")
            config = DraftConfig.from_json(raw)
            with safe_open(folder / _WEIGHTS, "pt") as file:
                version = int((file.metadata() or {}).get("draft_version", 0))
                # SGLang ignores the first, and uses the target's embedding for the second.
                names = set(file.keys()) - {"t2d", "embed_tokens.weight"}
                weights = {name: file.get_tensor(name) for name in names}
            if "d2t" not in weights:
                raise DraftError("d2t is missing")
            vocab = VocabMap.from_d2t(weights.pop("d2t"), config.vocab_size)
            return cls(config, weights, vocab, version)
        except (OSError, ValueError, SafetensorError) as error:
            raise DraftError(
                f"Cannot read the draft in {folder}: {error}. Expected an EAGLE3 draft in "
                f"SpecForge's layout, with {_CONFIG} and {_WEIGHTS}."
            ) from None
