"""Records how a loader derives one of a model's tensors from others, so that it can be redone.

MLA's absorbed key and value matrices are such tensors. They are in no checkpoint, and yet they
decide the next token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from sglang_bridge.protocol import Geometry
from sglang_bridge.tracing.memory import ModelMemory, Region, geometry_of, storage_of


@dataclass(frozen=True, eq=False)
class _Call:
    """One op, with recipes in place of its tensor arguments."""

    op: Any
    arguments: Any
    output: int
    reads_model: bool


@dataclass(frozen=True, eq=False)
class _Result:
    """A view of the memory that a call fills."""

    call: _Call
    dtype: torch.dtype
    geometry: Geometry


Recipe = Region | _Result | Tensor
"""A part of the model, something computed from such parts, or a constant."""


def reads_model(recipe: object) -> bool:
    return isinstance(recipe, Region) or (isinstance(recipe, _Result) and recipe.call.reads_model)


def evaluate(recipe: Any) -> Any:
    """Computes a recipe from the model's present weights."""
    if isinstance(recipe, Region):
        return recipe.view()
    if not isinstance(recipe, _Result):
        return recipe
    args, kwargs = tree_map(evaluate, recipe.call.arguments)
    filled = tree_leaves(recipe.call.op(*args, **kwargs))[recipe.call.output]
    shape, stride, offset = recipe.geometry
    view = torch.empty(0, dtype=recipe.dtype, device=filled.device)
    return view.set_(filled.untyped_storage(), offset, shape, stride)


class Recipes:
    """Knows how each temporary tensor was computed, and keeps none of them alive."""

    def __init__(self, memory: ModelMemory) -> None:
        self._memory = memory
        self._calls: dict[StorageWeakRef, _Call] = {}

    def of(self, tensor: Tensor) -> Recipe:
        if call := self._calls.get(storage_of(tensor)):
            return _Result(call, tensor.dtype, geometry_of(tensor))
        return self._memory.region_of(tensor) or tensor

    def computed(self, recipe: Recipe, like: Tensor) -> Tensor:
        """Returns a new tensor with the value that `recipe` would leave in `like`."""
        shape, dtype = like.shape, like.dtype

        def copy(value: Tensor) -> Tensor:
            return value.new_empty(shape, dtype=dtype).copy_(value)

        result = copy(evaluate(recipe))
        self._calls[storage_of(result)] = _Call(copy, ((recipe,), {}), 0, reads_model(recipe))
        return result

    def run(self, op: Any, args: Any, kwargs: Any, written: Sequence[Tensor]) -> Any:
        """Runs an op that reads no checkpoint tensor and writes none of the model's."""
        if op.is_view:
            return op(*args, **kwargs)
        arguments = tree_map_only(Tensor, self.of, (args, kwargs))
        result = op(*args, **kwargs)
        has_weights = any(map(reads_model, tree_leaves(arguments)))
        rewritten = set(map(storage_of, written))
        for output, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, Tensor) and not self._memory.slot_of(tensor):
                key = storage_of(tensor)
                if key in rewritten or key not in self._calls:
                    self._calls[key] = _Call(op, arguments, output, has_weights)
        return result
