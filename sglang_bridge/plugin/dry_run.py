"""Runs SGLang's loader without writing, to check tensors that the traced layout does not cover."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from sglang_bridge.weights.tensors import Tensors


class _DryRun(TorchDispatchMode):
    """A dispatch mode that skips each write to a parameter, and records which tensor caused it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._protected = {p.untyped_storage().data_ptr() for p in model.parameters()}
        self.loading = ""
        self.written: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        writes = op._schema.is_mutable and isinstance(args[0], Tensor)
        if not writes or args[0].untyped_storage().data_ptr() not in self._protected:
            return op(*args, **kwargs or {})
        if op is torch.ops.aten.copy_.default:
            args[1].expand_as(args[0])  # raises as the copy would
        self.written.add(self.loading)
        return args[0]

    def feed(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors to the loader, and tracks which one it is loading."""
        for name, tensor in tensors.items():
            self.loading = name
            yield name, tensor


def dry_run_load(model: Any, tensors: Tensors) -> set[str]:
    """Returns the names of the tensors that `model.load_weights` would write, and writes none.

    Where the loader would fail, this raises a `ValueError` that names the tensor.
    """
    dry_run = _DryRun(model)
    try:
        with dry_run:
            type(model).load_weights(model, dry_run.feed(tensors))
    except Exception as error:
        shape = tuple(tensors[dry_run.loading].shape)
        raise ValueError(f"{dry_run.loading} {shape} cannot be loaded: {error!r}") from None
    return dry_run.written
