"""Checks that tensors match an engine's model in name, shape, dtype and range.

The trainer checks before it sends, and the engine checks again before it loads.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from sglang_bridge.protocol import Layout
from sglang_bridge.weights.tensors import Tensors, dtype_name, dtype_named
from specroll_core.proposal import GATE_TENSOR

# A language model's trainer has no other modality's encoder, and no scales of activations. Other
# tools' drafts have no gate.
_OPTIONAL = re.compile(
    r"\b(visual|vision_\w+|audio_tower|multi_modal_projector|mm_projector)\.|\.([kv]|input)_scale$"
    rf"|^{GATE_TENSOR}$"
)


def left_out(needed: Iterable[str], given: Collection[str]) -> set[str]:
    """Returns the names in `needed` that belong to an optional part of which nothing is `given`."""
    present = {found[0] for found in map(_OPTIONAL.search, given) if found}
    return {name for name in needed if (part := _OPTIONAL.search(name)) and part[0] not in present}


class WeightMismatchError(ValueError):
    """A tensor is missing or cannot be loaded into the model. The message names it."""


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _extremes(tensor: Tensor) -> list[Tensor]:
    """Returns some elements, among which is the largest in magnitude, or else a NaN."""
    if _is_plain_float(tensor.dtype):
        return list(tensor.aminmax())
    # Converting FP8 is a hundred times slower than reading its bytes, which order it by magnitude.
    signed = tensor.view(torch.int8)
    found = [signed.amax(), tensor.view(torch.uint8).amax()]
    if dtype_name(tensor.dtype).endswith("fnuz"):  # whose NaN has the bits of a negative zero
        found.append(signed.amin())
    return [byte.view(tensor.dtype) for byte in found]


def peaks(tensors: Tensors) -> dict[str, float]:
    """Returns the largest magnitude in each floating-point tensor, with one wait for each dtype.

    It raises `WeightMismatchError` if one holds NaN or infinity.
    """
    alike: dict[object, dict[str, list[Tensor]]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            alike[tensor.device, tensor.dtype][name] = _extremes(tensor.detach())
    found: dict[str, float] = {}
    for extremes in alike.values():
        rows = torch.stack([one for row in extremes.values() for one in row]).cpu().double()
        found.update(
            zip(extremes, rows.view(len(extremes), -1).abs().amax(1).tolist(), strict=True)
        )
    for name in tensors:
        if not found.get(name, 0) < torch.inf:
            raise WeightMismatchError(f"{name} holds NaN or infinity")
    return found


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Returns whether no tensor holds NaN or infinity."""
    try:
        peaks({str(number): tensor for number, tensor in enumerate(tensors)})
    except WeightMismatchError:
        return False
    return True


class WeightValidator:
    """Checks tensors against the layout of one model in an engine."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._shards = layout.positions
        self._opaque = layout.opaque | layout.unsliced
        self._ignored = set(layout.ignored)

    def knows(self, name: str) -> bool:
        """Returns whether the layout has a traced slice of the checkpoint tensor `name`."""
        return name in self._shards

    def ignores(self, name: str) -> bool:
        """Returns whether `name` is in the engine's checkpoint, and is of no use to this model."""
        return name in self._ignored

    def check(self, tensors: Tensors, peak_of: Mapping[str, float], *, strict: bool) -> None:
        """Raises `WeightMismatchError` for the first tensor that must not be loaded.

        `peak_of` is the result of `peaks`. `strict` also refuses an unknown name, if the layout has
        no opaque parameter that it could belong to.
        """
        for name, tensor in tensors.items():
            if name in self.layout.shared:
                raise WeightMismatchError(
                    f"{name} is shared with the target, which it would overwrite"
                )
            if name in self._shards:
                self._check_plain(name, tensor, peak_of.get(name))
            elif name in self._opaque:
                self._check_opaque(name, tensor)
            elif strict and not self.layout.opaque and name not in self._ignored:
                raise WeightMismatchError(f"the engine has no tensor named {name}")

    def missing(self, names: Collection[str]) -> list[str]:
        """Returns the checkpoint tensors that the model needs and that are not in `names`."""
        needed = [*self._shards, *self.layout.unsliced]
        if not needed and not any(name in names for name in self._opaque):
            return list(self._opaque)  # a wholly opaque model, and not one name matches
        optional = left_out(needed, names)
        return [name for name in needed if name not in names and name not in optional]

    def check_complete(self, names: Collection[str]) -> None:
        """Raises `WeightMismatchError` unless `names` has every tensor that the model needs."""
        if missing := self.missing(names):
            others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise WeightMismatchError(f"{missing[0]} is missing{others}")

    def _check_plain(self, name: str, tensor: Tensor, peak: float | None) -> None:
        shard, shape = self.layout.shards[self._shards[name][-1]], tuple(tensor.shape)
        engine_dtype = dtype_named(shard.dtype)
        if shape != shard.full_shape:
            raise WeightMismatchError(
                f"{name} has shape {shape}, but the engine's has {shard.full_shape}"
            )
        if _is_plain_float(tensor.dtype) != _is_plain_float(engine_dtype):
            raise WeightMismatchError(
                f"{name} is {dtype_name(tensor.dtype)}, but the engine's is {shard.dtype}"
            )
        if peak and engine_dtype.is_floating_point and peak > torch.finfo(engine_dtype).max:
            raise WeightMismatchError(f"{name} holds {peak:g}, which is infinity in {shard.dtype}")

    def _check_opaque(self, name: str, tensor: Tensor) -> None:
        engine_dtype = self._opaque[name]
        quantised = name.endswith(".weight") and not _is_plain_float(dtype_named(engine_dtype))
        if quantised and _is_plain_float(tensor.dtype):  # SGLang would cast it, with no scale
            raise WeightMismatchError(
                f"{name} is {dtype_name(tensor.dtype)}, but the engine's is quantised to "
                f"{engine_dtype}, and takes only tensors that are quantised alike"
            )
