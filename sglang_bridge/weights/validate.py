"""Do these tensors belong in that model? The trainer asks before it sends, the engine again."""

from collections.abc import Collection

import torch
from torch import Tensor

from sglang_bridge.protocol import Layout
from sglang_bridge.weights.tensors import Tensors, dtype_name, dtype_named


class WeightMismatchError(ValueError):
    """The message names the tensor."""


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _extremes(tensor: Tensor) -> Tensor:
    wide = tensor if _is_plain_float(tensor.dtype) else tensor.bfloat16()
    return torch.stack(wide.detach().aminmax())


def peaks(tensors: Tensors) -> dict[str, float]:
    """The largest magnitude in each floating-point tensor. Raises if one is not finite."""
    extremes = {n: _extremes(t) for n, t in tensors.items() if t.is_floating_point() and t.numel()}
    found = {name: float(pair.abs().max()) for name, pair in extremes.items()}
    for name, peak in found.items():
        if not peak < torch.inf:
            raise WeightMismatchError(f"{name} holds NaN or infinity")
    return found


class WeightValidator:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._shards = {shard.name: shard for shard in layout.shards}
        self._opaque = layout.opaque | layout.unsliced

    def knows(self, name: str) -> bool:
        return name in self._shards

    def check(self, tensors: Tensors, peak_of: dict[str, float], *, strict: bool) -> None:
        """`strict` also refuses an unknown name, where the layout explains every parameter."""
        for name, tensor in tensors.items():
            if name in self.layout.shared:
                raise WeightMismatchError(
                    f"{name} is shared with the target, which it would overwrite"
                )
            if name in self._shards:
                self._check_plain(name, tensor, peak_of.get(name))
            elif name in self._opaque:
                self._check_opaque(name, tensor)
            elif strict and not self.layout.opaque:
                raise WeightMismatchError(f"the engine has no tensor named {name}")

    def missing(self, names: Collection[str]) -> list[str]:
        needed = [*self._shards, *self.layout.unsliced]
        if not needed and not any(name in names for name in self._opaque):
            return list(self._opaque)  # all that is known of such a model is that these aren't it
        return [name for name in needed if name not in names]

    def check_complete(self, names: Collection[str]) -> None:
        if missing := self.missing(names):
            others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise WeightMismatchError(f"{missing[0]} is missing{others}")

    def _check_plain(self, name: str, tensor: Tensor, peak: float | None) -> None:
        shard, shape = self._shards[name], tuple(tensor.shape)
        held = dtype_named(shard.dtype)
        if shape != shard.full_shape:
            raise WeightMismatchError(
                f"{name} has shape {shape}, but the engine's has {shard.full_shape}"
            )
        if _is_plain_float(tensor.dtype) != _is_plain_float(held):
            raise WeightMismatchError(
                f"{name} is {dtype_name(tensor.dtype)}, but the engine's is {shard.dtype}"
            )
        if peak and held.is_floating_point and peak > torch.finfo(held).max:
            raise WeightMismatchError(f"{name} holds {peak:g}, which is infinity in {shard.dtype}")

    def _check_opaque(self, name: str, tensor: Tensor) -> None:
        held = self._opaque[name]
        quantised = name.endswith(".weight") and not _is_plain_float(dtype_named(held))
        if quantised and _is_plain_float(tensor.dtype):  # SGLang would cast it, with no scale
            raise WeightMismatchError(
                f"{name} is {dtype_name(tensor.dtype)}, but the engine's is quantised to {held}, "
                "and takes only tensors that are quantised alike"
            )
