"""Reads a checkpoint of 8-bit weights and their scales as the plain weights that they stand for.

transformers does so only without a GPU and for whole blocks, and then quantises all that it saves.
"""

from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from specroll_core.weight_files import map_files, read_config, weight_files

_SCALES = ("_scale_inv", "_scale")
_OF_ACTIVATIONS = (".input_scale", ".activation_scale", ".input_scale_ub", ".k_scale", ".v_scale")
_EIGHT_BITS = (torch.float8_e4m3fn, torch.int8)


@dataclass(frozen=True)
class Scaled:
    """A weight that is restored when it is indexed, as transformers expects of a file's tensor."""

    weight: Tensor
    scale: Tensor
    block: tuple[int, int] | None

    def __getitem__(self, _: EllipsisType) -> Tensor:
        scale, shape = self.scale.float(), self.weight.shape
        scale = scale.view(*scale.shape, *[1] * (len(shape) - scale.ndim))
        for dim in (-2, -1):
            if (count := scale.shape[dim]) not in (1, shape[dim]):
                size = self.block[dim] if self.block else shape[dim] // count
                scale = scale.repeat_interleave(size, dim).narrow(dim, 0, shape[dim])
        return self.weight.float().mul_(scale)


class ScaledFolder:
    """A checkpoint whose weights may have scales: one for each block, row or tensor."""

    def __init__(self, folder: Path) -> None:
        config = read_config(folder)
        inner = config.get("text_config") or {}
        settings = config.get("quantization_config") or inner.get("quantization_config") or {}
        self._stored = stored = map_files(weight_files(folder))
        groups = (settings.get("config_groups") or {}).values()
        blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
        self._block = next(filter(None, [settings.get("weight_block_size"), *blocks]), None)
        small = [name for name, tensor in stored.items() if tensor.dtype in _EIGHT_BITS]
        self._scales = {n: n + end for n in small for end in _SCALES if n + end in stored}
        # Zero points, packed values and scales that are bare exponents are left to transformers.
        self.is_scaled = (
            0 < len(self._scales) == len(small)
            and all(stored[scale].is_floating_point() for scale in self._scales.values())
            and not any(name.endswith(("zero_point", "_packed")) for name in stored)
            and not (settings.get("quant_method") == "fp8" and self._has(torch.int8))
        )

    def _has(self, dtype: torch.dtype) -> bool:
        return any(tensor.dtype == dtype for tensor in self._stored.values())

    def tensors(self) -> dict[str, Any]:
        """Returns the weights by name, without scales. `[...]` gives the tensor of each."""
        stored, scales = self._stored, set(self._scales.values())
        if not self.is_scaled:
            return stored
        plain = {
            n: t for n, t in stored.items() if not (n in scales or n.endswith(_OF_ACTIVATIONS))
        }
        return plain | {
            n: Scaled(stored[n], stored[s], self._block) for n, s in self._scales.items()
        }
