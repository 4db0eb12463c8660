"""Where a target's tensors come from, under their Hugging Face names."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

_INDEX = "model.safetensors.index.json"


class SourceError(ValueError):
    """A checkpoint cannot be read."""


def _checkpoint_tensors(folder: Path) -> dict[str, Tensor]:
    try:
        files = {"model.safetensors"}
        if (folder / _INDEX).exists() and not (folder / "model.safetensors").exists():
            files = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
        tensors = {name: t for file in files for name, t in load_file(folder / file).items()}
        tied = json.loads((folder / "config.json").read_bytes()).get("tie_word_embeddings")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        raise SourceError(
            f"Cannot read the checkpoint in {folder}: {error}. Expected what `save_pretrained` "
            "writes: config.json and safetensors files."
        ) from None
    if tied:  # some tied checkpoints store the embedding twice, and engines hold it once
        tensors.pop("lm_head.weight", None)
    return tensors


def target_tensors(source: nn.Module | str | Path) -> dict[str, Tensor]:
    if isinstance(source, nn.Module):
        return {name: parameter.detach() for name, parameter in source.named_parameters()}
    return _checkpoint_tensors(Path(source))
