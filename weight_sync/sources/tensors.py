"""Sources that are named tensors already: a checkpoint folder, a mapping, an iterator."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from torch import Tensor
from torch.distributed.tensor import DTensor

from sglang_bridge.protocol import TargetModelInfo
from sglang_bridge.weights.tensors import Tensors
from specroll_core.weight_files import map_files, weight_files
from weight_sync.errors import SourceError
from weight_sync.sources.base import Named, Source

_EMPTY = "The target has no tensors. If it is an iterator, make a new one for each sync."


def read_folder(folder: Path) -> Tensors:
    """Memory-maps the safetensors checkpoint in `folder`, or raises `SourceError`."""
    try:
        if not (files := weight_files(folder)):
            raise ValueError("it has no safetensors file" if folder.is_dir() else "it is no folder")
        return map_files(files)
    except ValueError as error:
        raise SourceError(
            f"Cannot read the checkpoint in {folder}: {error}. "
            "Expected what `save_pretrained` writes."
        ) from None


def validate_named_tensor(item: object) -> Named:
    """Returns `item` as a name and a detached tensor.

    It raises `SourceError` unless `item` is such a pair, and the tensor is whole and has data.
    """
    match item:
        case (str(name), DTensor()):
            raise SourceError(f"{name} is sharded. Give the FSDP2 module itself, on every rank.")
        case (str(name), Tensor() as tensor):
            if tensor.is_meta:
                raise SourceError(f"{name} has no data. Load or un-offload the model first.")
            return name, tensor.detach()
    raise SourceError(f"Expected pairs of a name and a tensor, not {item!r:.80}.")


class TensorSource(Source):
    """A source over named tensors that all exist at once, so it can be read repeatedly."""

    def __init__(self, items: Iterable[object]) -> None:
        self._named = [validate_named_tensor(item) for item in items]
        if not self._named:
            raise SourceError(_EMPTY)
        self.device = self._named[0][1].device

    def tensors(self, served: TargetModelInfo) -> Iterator[Named]:
        return iter(self._named)


class IteratorSource(Source):
    """A source over an iterator of named tensors, which can be read only once."""

    repeatable = False

    def __init__(self, items: Iterable[object]) -> None:
        named = map(validate_named_tensor, items)
        if (first := next(named, None)) is None:
            raise SourceError(_EMPTY)
        self.device = first[1].device
        self._named = chain(iter([first]), named)

    def tensors(self, served: TargetModelInfo) -> Iterator[Named]:
        # Copied, because an iterator may refill one buffer while a bucket still refers to it.
        return ((name, tensor.clone()) for name, tensor in self._named)
