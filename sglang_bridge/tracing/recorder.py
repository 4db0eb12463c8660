"""Runs a loader so that it changes nothing, and records what it would have written."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sglang_bridge.protocol import Shard, TensorSpec
from sglang_bridge.tracing.memory import ModelMemory, Region, Slot
from sglang_bridge.tracing.origins import Origins, Slice
from sglang_bridge.tracing.recipes import Recipe, Recipes, evaluate, reads_model
from sglang_bridge.weights.digest import digests

aten = torch.ops.aten
TRANSFORMED = "SGLang's loader transforms it"
_NOT_REPEATABLE = "SGLang derives it with a kernel that cannot be repeated"
_FILLS = (aten.fill_.Scalar, aten.zero_.default)


@dataclass
class Writes:
    """What a loader would write into one slot."""

    shards: dict[Region, Shard] = field(default_factory=dict)
    derived: dict[Region, Recipe] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    """The checkpoint tensors that go into it."""
    padding: set[Region] = field(default_factory=set)
    """The parts that it fills with constants."""
    obstacle: str | None = None
    """Why its content cannot be predicted from them, if it cannot."""


class LoadError(ValueError):
    """The loader failed. `index` is that of the tensor it was loading, or None if it had all."""

    def __init__(self, cause: Exception, index: int | None) -> None:
        super().__init__(repr(cause))
        self.index = index


@contextmanager
def _without_threads() -> Iterator[None]:
    """Makes thread pools run this thread's jobs at once, since a dispatch mode is thread-local."""
    submit, owner = ThreadPoolExecutor.submit, threading.get_ident()

    def submit_here(pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != owner:
            return submit(pool, job, *args, **kwargs)
        done: Future[Any] = Future()
        done.set_result(job(*args, **kwargs))
        return done

    with patch.object(ThreadPoolExecutor, "submit", submit_here):
        yield


def _written_by(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if not op._schema.is_mutable:
        return []
    formal = op._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]
    return [tensor for tensor in tree_leaves(written) if isinstance(tensor, Tensor)]


class Recorder(TorchDispatchMode):
    """Records the writes of `model.load_weights` in `writes`, over any number of `load` calls."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self.memory = ModelMemory(model)
        self.origins = Origins()
        self._recipes = Recipes(self.memory)
        self._scalar: Tensor | None = None
        """The checkpoint tensor whose one value the loader has just read."""
        self.writes: dict[Slot, Writes] = defaultdict(Writes)

    def load(self, specs: Sequence[TensorSpec]) -> None:
        """Runs the loader on tensors of these names and shapes, or raises `LoadError`."""
        stand_ins = [(spec.name, self.origins.stand_in(spec)) for spec in specs]
        index: int | None = None

        def feed() -> Iterator[tuple[str, Tensor]]:
            nonlocal index
            for index, named in enumerate(stand_ins):  # noqa: B007
                yield named
            index = None

        loader: Any = type(self._model)  # the instance's method may be intercepted
        try:
            with torch.no_grad(), _without_threads(), self:
                loader.load_weights(self._model, feed())
        except Exception as error:
            raise LoadError(error, index) from None
        finally:
            for slot, replacement in self.memory.restore().items():
                self._record_replacement(slot, replacement)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._can_decompose():  # in inference mode, torch leaves this to the dispatch mode
            with self:
                return op.decompose(*args, **kwargs)
        written = _written_by(op, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        names = self.origins.names_in(tensors)
        if any(map(self.memory.slot_of, written)):
            for destination in written:
                self._record_write(destination, op, args, kwargs, names)
            return written[0]
        if not names:
            return self._recipes.run(op, args, kwargs, written)
        if op is aten._local_scalar_dense.default:
            self._scalar = args[0]
            return 1
        return self.origins.run(op, args, kwargs, written, names)

    def _record_write(
        self, destination: Tensor, op: Any, args: Any, kwargs: Any, names: frozenset[str]
    ) -> None:
        if op is aten.copy_.default:
            args[1].expand_as(destination)  # raises as the copy would
        scalar, self._scalar = self._scalar, None
        if not (slot := self.memory.slot_of(destination)) or not destination.numel():
            return
        if op is aten.copy_.default:
            self._record_copy(slot, destination, args[1])
        elif op is aten.fill_.Scalar and scalar is not None:
            self._record_copy(slot, destination, scalar)
        elif kwargs.get("out") is destination and not names:
            scratch = self._recipes.run(aten.empty_like.default, (destination,), {}, ())
            self._recipes.run(op, args, kwargs | {"out": scratch}, [scratch])
            self._record_copy(slot, destination, scratch)
        elif (recipe := self._derivation_of(slot, destination)) is not None and not names:
            scratch = self._recipes.computed(recipe, destination)
            self._recipes.run(op, (scratch, *args[1:]), kwargs, [scratch])
            self._record_copy(slot, destination, scratch)
        elif op in _FILLS:
            self._record_padding(slot, destination)
        else:
            self.writes[slot].names |= names
            self.writes[slot].obstacle = TRANSFORMED

    def _derivation_of(self, slot: Slot, part: Tensor) -> Recipe | None:
        region = self.memory.region_of(part)
        return self.writes[slot].derived.get(region) if region else None

    def _record_padding(self, slot: Slot, part: Tensor) -> None:
        if region := self.memory.region_of(part):
            self.writes[slot].padding.add(region)

    def _record_copy(self, slot: Slot, destination: Tensor, source: Tensor) -> None:
        if not self.origins.names_in([source]):
            self._record_derivation(slot, destination, source)
            return
        writes = self.writes[slot]
        for part, piece in self.origins.pieces(destination, source):
            if piece is None:
                self._record_padding(slot, part)
                continue
            writes.names |= piece.names
            shard = piece.shard(part.dtype) if isinstance(piece, Slice) else None
            if shard and (region := self.memory.region_of(part)):
                writes.shards[region] = shard
            else:
                writes.obstacle = TRANSFORMED

    def _record_derivation(self, slot: Slot, destination: Tensor, value: Tensor) -> None:
        recipe, region = self._recipes.of(value), self.memory.region_of(destination)
        if not reads_model(recipe):
            self._record_padding(slot, destination)
        # A Triton kernel bypasses the dispatcher, so its result is missing from the recipe.
        elif region and len(set(digests([value, evaluate(recipe)]))) == 1:
            self.writes[slot].derived[region] = recipe
        else:
            self.writes[slot].obstacle = _NOT_REPEATABLE

    def _record_replacement(self, slot: Slot, replacement: Tensor) -> None:
        """Records that the loader would put a new tensor into a slot, and not write the old."""
        if replacement.shape != slot.tensor.shape or replacement.dtype != slot.tensor.dtype:
            self.writes[slot].names |= self.origins.names_in([replacement])
            self.writes[slot].obstacle = TRANSFORMED
        else:
            self._record_copy(slot, slot.tensor.detach(), replacement)
