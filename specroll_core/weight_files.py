"""Reads and writes checkpoint files.

Reading maps them into memory, so no tensor is copied. No code in a pickle is run.
"""

import json
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from specroll_core.atomic import atomic_file

Tensors = dict[str, Tensor]

_SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    """Returns the folder's safetensors files: those in its index, if it has one.

    The index is ignored beside a lone `model.safetensors`, because `save_pretrained` leaves an old
    index behind when a smaller save replaces the shards.
    """
    files = sorted(folder.glob("*.safetensors"))
    if not (folder / INDEX).exists() or files == [folder / _SINGLE]:
        return files
    try:
        index = json.loads((folder / INDEX).read_bytes())
        return sorted({folder / name for name in index["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / INDEX} is not a valid weight index ({error!r})") from None


def map_files(files: Iterable[Path]) -> Tensors:
    """Memory-maps safetensors files, and returns their tensors by name.

    Raises `ValueError` if a file is unreadable, or if two files hold the same name.
    """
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


def write_atomically(file: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """Writes a safetensors file under a temporary name, and then renames it to `file`."""
    try:
        with atomic_file(file) as partial:
            save_file(
                {name: t.cpu().contiguous() for name, t in tensors.items()}, partial, metadata
            )
    except SafetensorError as error:
        raise OSError(f"Cannot write {file}: {error}. Check the disk's space.") from None


def _unpickle_tensors(file: Path) -> Tensors:
    try:
        found = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise ValueError(
            f"{file} is damaged or holds more than tensors, and no pickle is run"
        ) from None
    except Exception as error:  # a damaged file can fail in any way
        raise ValueError(f"{file} cannot be read as PyTorch weights ({error!r:.200})") from None
    if not isinstance(found, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in found.items()
    ):
        raise ValueError(f"{file} is not a flat dictionary of tensors")
    return {name: tensor.detach() for name, tensor in found.items()}


def map_any_format(folder: Path) -> Tensors:
    """Returns a folder's tensors, from safetensors if it has any, or else from `.bin` files.

    SGLang has the same preference.
    """
    if files := weight_files(folder):
        return map_files(files)
    if not (files := sorted(folder.glob("pytorch_model*.bin"))):
        raise ValueError("it has neither safetensors files nor pytorch_model.bin")
    return {name: t for file in files for name, t in _unpickle_tensors(file).items()}


def read_config(folder: Path) -> dict[str, Any]:
    """Returns the folder's parsed `config.json`. Raises `ValueError` if it is unreadable."""
    try:
        raw = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"config.json cannot be read ({error})") from None
    if not isinstance(raw, dict):
        raise ValueError("config.json is not a JSON object")
    return raw
