"""Linear layers on oneDNN's packed weights, with which 4 rows cost about as much as 1.

A packed weight is a copy. Each is checked against its parameter after a push and with every digest,
so what an engine computes with is what it has reported.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from torch import Tensor, nn

if TYPE_CHECKING:
    from sglang_bridge.hooks import Hook

_TYPICAL_ROWS = 16

_epoch = 0
_copies: dict[nn.Module, PackedWeight] = {}


def _hash(address: int, size: int) -> int:
    return xxhash.xxh3_64_intdigest(memoryview((ctypes.c_char * size).from_address(address)))


class PackedWeight:
    """A weight's copy in oneDNN's layout, with hashes that show when either has changed."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self._checked_in = weight, _epoch
        self.packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.data, _TYPICAL_ROWS)
        self._hashes = self._hash_both()

    def _hash_both(self) -> tuple[int, int]:
        ops = torch.ops.mkldnn
        return (
            _hash(self.weight.data_ptr(), self.weight.nbytes),
            _hash(ops.data_ptr(self.packed), ops._nbytes(self.packed)),
        )

    def is_copy_of(self, weight: Tensor) -> bool:
        """Returns whether this is still a correct copy of `weight`."""
        if self._checked_in != _epoch and self._hash_both() == self._hashes:
            self._checked_in = _epoch
        return weight is self.weight and self._checked_in == _epoch


def _copy_of(layer: nn.Module) -> PackedWeight | None:
    weight = getattr(layer, "weight", None)
    if weight is None or weight.dtype != torch.float32 or not weight.is_contiguous():
        return None
    if layer in _copies and not _copies[layer].is_copy_of(weight):
        del _copies[layer]  # first, so that its memory is used again
    if layer not in _copies:
        _copies[layer] = PackedWeight(weight)
    return _copies[layer]


def _invalidate_copies() -> None:
    global _epoch
    _epoch += 1


def refresh_copies() -> None:
    """Checks every packed copy against its weight, and packs those that differ again."""
    _invalidate_copies()
    for layer in list(_copies):
        _copy_of(layer)


def drop_copies() -> None:
    """Frees the packed copies. Each is made again when its layer next runs."""
    _copies.clear()


def linear(layer: nn.Module, inputs: Tensor, bias: Tensor | None) -> Tensor | None:
    """Applies `layer` with its packed weight, or returns None if it cannot be packed."""
    if inputs.dtype != torch.float32 or not len(inputs) or (copy := _copy_of(layer)) is None:
        return None
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, copy.packed, bias, "none", [], "")
    return result


def _apply(original: Hook, method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    result = linear(layer, x, bias)
    return original(method, layer, x, bias) if result is None else result


def _head(original: Hook, processor: Any, states: Tensor, head: Any, *args: Any, **kw: Any) -> Any:
    result = None if hasattr(head, "apply_lora") else linear(head, states, bias=None)
    return original(processor, states, head, *args, **kw) if result is None else result


def _requests(original: Hook, scheduler: Any, requests: list[Any], *args: Any, **kw: Any) -> Any:
    if any("UpdateWeight" in type(request).__name__ for request in requests):
        _invalidate_copies()  # lazily, as a push can take many requests
    return original(scheduler, requests, *args, **kw)


HOOKS: dict[str, Hook] = {
    "layers.quantization.unquant.UnquantizedLinearMethod.apply": _apply,
    "layers.logits_processor.LogitsProcessor._compute_lm_head": _head,
    "managers.scheduler.Scheduler.process_input_requests": _requests,
}
