"""Turns a loader's writes into one rank's map of a model: slices, derived and opaque tensors."""

import logging
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from sglang_bridge.protocol import Shard, TensorSpec
from sglang_bridge.tracing.memory import Region, Slot
from sglang_bridge.tracing.recipes import Recipe, evaluate
from sglang_bridge.tracing.recorder import TRANSFORMED, LoadError, Recorder, Writes
from sglang_bridge.weights.digest import digests
from sglang_bridge.weights.tensors import dtype_name, raw_bytes

_log = logging.getLogger(__name__)
_UNWRITTEN = "no tensor of the engine's checkpoint could be followed into it"
_PARTLY_WRITTEN = "the engine's checkpoint fills only a part of it"


@dataclass
class Tracing:
    """Where one rank holds a checkpoint's tensors."""

    shards: list[tuple[Shard, Region]] = field(default_factory=list)
    derived: list[tuple[Region, Recipe]] = field(default_factory=list)
    opaque: dict[Slot, str] = field(default_factory=dict)
    """The tensors that cannot be compared with a checkpoint's, each with the reason."""
    unsliced: dict[str, str] = field(default_factory=dict)
    """The checkpoint tensors that load into opaque ones, each with the dtype that it must have."""
    failed: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of the checkpoint tensors that the loader cannot take without their data."""
    groups: Collection[frozenset[str]] = ()
    """Checkpoint tensors that the loader ignores unless it gets them in one call."""

    def derive(self) -> None:
        """Computes the derived tensors from the present weights, as the loader would."""
        for region, recipe in self.derived:
            region.view().copy_(evaluate(recipe))

    def stale(self) -> list[str]:
        """Returns the derived tensors that do not follow from the present weights."""
        names = []
        for region, recipe in self.derived:
            held = region.view()
            if len(set(digests([held, evaluate(recipe).to(held.dtype).expand_as(held)]))) > 1:
                names.append(region.slot.name)
        return names


def _kind(spec: TensorSpec) -> str:
    return re.sub(r"\d+", "", spec.name)


def _load_what_loads(recorder: Recorder, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Runs the loader on all tensors, and returns those on which it fails.

    One failure stands for the same tensor of every layer, since each call of a loader is slow.
    """
    failed: list[TensorSpec] = []
    pending = [list(specs)]
    while pending:
        kinds = set(map(_kind, failed))
        batch = pending.pop()
        failed += [spec for spec in batch if _kind(spec) in kinds]
        if not (batch := [spec for spec in batch if _kind(spec) not in kinds]):
            continue
        try:
            recorder.load(batch)
        except LoadError as error:
            if error.index is not None or len(batch) == 1:
                failed.append(batch.pop(error.index or 0))
                _log.info("specroll cannot trace %s: %s", failed[-1].name, error)
                pending.append(batch)  # from its start, for any tensors that are derived at its end
            else:  # it collects all tensors first, or fails after the last
                pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return failed


def _nonzero_bytes(region: Region) -> int:
    return int(torch.count_nonzero(raw_bytes(region.view())))


def _obstacle(slot: Slot, writes: Writes) -> str | None:
    """Returns why a slot's content cannot be predicted from its writes, if it cannot."""
    if writes.obstacle or (writes.shards and writes.derived):
        return writes.obstacle or TRANSFORMED
    if not slot.is_parameter:
        return None
    regions = [*writes.shards, *writes.derived]
    if not (regions or writes.padding):  # a rank's whole share may be padding
        return _UNWRITTEN
    if sum(math.prod(r.geometry[0]) for r in (*regions, *writes.padding)) >= slot.tensor.numel():
        return None
    is_padded = sum(map(_nonzero_bytes, regions)) == _nonzero_bytes(Region.whole(slot))
    return None if is_padded else _PARTLY_WRITTEN


def trace(
    model: nn.Module,
    specs: Sequence[TensorSpec],
    *,
    skips: Callable[[Slot], bool] = lambda slot: False,
    known_obstacle: Callable[[Slot], str | None] = lambda slot: None,
) -> Tracing:
    """Finds where `model.load_weights` puts the tensors `specs`, and changes nothing.

    Slots for which `skips` is true are left out. `known_obstacle` gives the reason for a slot that
    is opaque whatever the loader does.
    """
    recorder = Recorder(model)
    failed = _load_what_loads(recorder, specs)
    tracing = Tracing(
        unsliced={spec.name: spec.dtype for spec in failed},
        failed={spec.name: spec.shape for spec in failed},
        groups=recorder.origins.groups,
    )
    for slot in dict.fromkeys([*recorder.memory.parameters(), *recorder.writes]):
        writes = recorder.writes.get(slot) or Writes()
        is_default_scale = slot.tensor.numel() == 1 and not (writes.names or writes.derived)
        if skips(slot) or is_default_scale:
            continue
        if reason := known_obstacle(slot) or _obstacle(slot, writes):
            tracing.opaque[slot] = reason
            tracing.unsliced |= dict.fromkeys(writes.names, dtype_name(slot.tensor.dtype))
        else:
            # In order of name, so that the order of a checkpoint's files does not matter.
            placed = ((shard, region) for region, shard in writes.shards.items())
            tracing.shards += sorted(placed, key=lambda one: (one[0].name, one[1].geometry[2]))
            tracing.derived += writes.derived.items()
    return tracing


def loaded_names(model: nn.Module, specs: Sequence[TensorSpec]) -> set[str]:
    """Returns the names among `specs` that `model.load_weights` would write, and writes none.

    Where the loader would fail, this raises a `ValueError` that names the tensor.
    """
    recorder = Recorder(model)
    try:
        recorder.load(specs)
    except LoadError as error:
        spec = specs[-1 if error.index is None else error.index]
        raise ValueError(f"{spec.name} {spec.shape} cannot be loaded: {error}") from None
    return {name for writes in recorder.writes.values() for name in writes.names}
