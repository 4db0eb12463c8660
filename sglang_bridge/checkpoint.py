"""Reads safetensors by mapping them into memory, so no tensor is copied and no pickle is run."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from sglang_bridge.tensors import Tensors

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    """`save_pretrained` leaves an old index behind when a smaller save replaces the shards."""
    files = sorted(folder.glob("*.safetensors"))
    if not (folder / _INDEX).exists() or files == [folder / _SINGLE]:
        return files
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        return sorted({folder / name for name in index["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / _INDEX} is no index of weights ({error!r})") from None


def map_files(files: Iterable[Path]) -> Tensors:
    tensors: Tensors = {}
    for file in files:
        try:
            found = load_file(file)
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{file} cannot be read as safetensors ({error})") from None
        if twice := tensors.keys() & found.keys():
            raise ValueError(f"{min(twice)} is in {file} and in another file")
        tensors |= found
    return tensors
