"""Chooses the source for whatever a caller gives as a target."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from weight_sync.errors import SourceError
from weight_sync.sources.base import Source
from weight_sync.sources.hf import ModuleSource
from weight_sync.sources.megatron import Converter, MegatronSource, is_megatron
from weight_sync.sources.tensors import IteratorSource, TensorSource, read_folder

Target = (
    nn.Module
    | Sequence[nn.Module]
    | str
    | Path
    | Mapping[str, Tensor]
    | Iterable[tuple[str, Tensor]]
)


def open_source(target: Target, converter: Converter | None = None) -> Source:
    """Returns the source that reads this kind of target, or raises `SourceError`."""
    if isinstance(target, str | os.PathLike):
        return TensorSource(read_folder(Path(target)).items())
    if isinstance(target, nn.Module):
        return MegatronSource([target], converter) if is_megatron(target) else ModuleSource(target)
    if isinstance(target, Mapping):
        return TensorSource(target.items())
    if isinstance(target, Sequence):
        chunks = [item for item in target if isinstance(item, nn.Module) and is_megatron(item)]
        is_model = 0 < len(chunks) == len(target)
        return MegatronSource(chunks, converter) if is_model else TensorSource(target)
    if isinstance(target, Iterable):
        return IteratorSource(target)
    raise SourceError(
        f"A {type(target).__name__} is no target. Give a model, a folder or named tensors."
    )
