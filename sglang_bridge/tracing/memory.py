"""Describes the tensors that a model owns, and undoes a loader's changes to its attributes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from sglang_bridge.protocol import Geometry


def storage_of(tensor: Tensor) -> StorageWeakRef:
    """Returns a key that all views of one allocation share, and that no later one can get."""
    return StorageWeakRef(tensor.untyped_storage())


def geometry_of(tensor: Tensor, origin: int = 0) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - origin


@dataclass(frozen=True)
class Slot:
    """A module's attribute that holds a tensor: a parameter, a buffer or a plain attribute."""

    name: str
    module: nn.Module
    attribute: str
    is_parameter: bool

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.attribute)
        return tensor


@dataclass(frozen=True)
class Region:
    """A view into a slot's tensor, which stays right if the slot is given new memory."""

    slot: Slot
    geometry: Geometry

    @classmethod
    def whole(cls, slot: Slot) -> "Region":
        return cls(slot, geometry_of(slot.tensor, int(slot.tensor.storage_offset())))

    def view(self) -> Tensor:
        tensor, (shape, stride, offset) = self.slot.tensor.detach(), self.geometry
        return tensor.as_strided(shape, stride, tensor.storage_offset() + offset)


def _slots(model: nn.Module) -> Iterator[Slot]:
    for prefix, module in model.named_modules():
        attributes = {**vars(module), **module._buffers, **module._parameters}
        for attribute, value in attributes.items():
            if isinstance(value, Tensor) and not value.is_meta and value.numel():
                name = f"{prefix}.{attribute}".removeprefix(".")
                yield Slot(name, module, attribute, attribute in module._parameters)


class ModelMemory:
    """A snapshot of which tensors a model owns. It copies none of their data."""

    def __init__(self, model: nn.Module) -> None:
        slots = sorted(_slots(model), key=lambda slot: not slot.is_parameter)
        self._held = {slot: (slot.tensor, slot.tensor.data) for slot in slots}
        self._by_storage: dict[StorageWeakRef, list[Slot]] = defaultdict(list)
        for slot, (tensor, _) in self._held.items():
            self._by_storage[storage_of(tensor)].append(slot)
        namespaces = [vars(module) for module in model.modules()]
        nested = [value for one in namespaces for value in one.values() if isinstance(value, dict)]
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = [
            (one, dict(one)) for one in namespaces + nested
        ]

    def slot_of(self, view: Tensor) -> Slot | None:
        """Returns the slot in whose memory `view` lies. Of tied slots, it is the first."""
        slots = self._by_storage.get(storage_of(view), ())
        starts = {slot: self._held[slot][1].data_ptr() for slot in slots}
        before = [slot for slot in slots if starts[slot] <= view.data_ptr()]
        parameters = [slot for slot in before if slot.is_parameter]
        return max(parameters or before or slots, key=starts.__getitem__, default=None)

    def region_of(self, view: Tensor) -> Region | None:
        """Returns the region that `view` is, or None if it is foreign or has another dtype."""
        if (slot := self.slot_of(view)) is None or (
            held := self._held[slot][1]
        ).dtype != view.dtype:
            return None
        return Region(slot, geometry_of(view, int(held.storage_offset())))

    def parameters(self) -> list[Slot]:
        """Returns the parameters, with each tied group once."""
        return [
            s for s, (_, held) in self._held.items() if s.is_parameter and self.slot_of(held) == s
        ]

    def restore(self) -> dict[Slot, Tensor]:
        """Puts every attribute back, and returns the tensors that had replaced the model's."""
        replaced = {}
        for slot, (tensor, held) in self._held.items():
            now = getattr(slot.module, slot.attribute, None)
            if isinstance(now, Tensor) and (now.is_meta or not now.is_set_to(held)):
                replaced[slot] = now.data
            if not tensor.is_set_to(held):
                tensor.data = held
        for live, saved in self._dicts:
            if live.keys() != saved.keys() or any(live[key] is not saved[key] for key in saved):
                live.clear()
                live.update(saved)
        return replaced
