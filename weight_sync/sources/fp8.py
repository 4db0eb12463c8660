"""Quantises a trainer's weights to block FP8, on their way to an engine."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from weight_sync.sources.base import Named

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_SMALLEST_PEAK = 1e-10  # so that a block of zeros has a scale


def quantise(weight: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Returns a matrix in E4M3, and the float32 scale that restores each of its blocks."""
    rows, columns = weight.shape
    padded = pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
    blocks = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=_SMALLEST_PEAK) / _LARGEST
    rounded = (blocks / scale).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return rounded.reshape(padded.shape)[:rows, :columns].contiguous(), scale[:, 0, :, 0]


def quantised(
    tensors: Iterable[Named], dtypes: Mapping[str, str], block: tuple[int, int]
) -> Iterator[Named]:
    """Quantises the matrices that engines hold in FP8. `dtypes` has theirs, by tensor name."""
    for name, tensor in tensors:
        scale_name = f"{name}_scale_inv"
        is_fp8 = (dtypes.get(name), dtypes.get(scale_name)) == ("float8_e4m3fn", "float32")
        if is_fp8 and tensor.ndim == 2 and tensor.is_floating_point() and tensor.itemsize > 1:
            yield from zip((name, scale_name), quantise(tensor, block), strict=True)
        else:
            yield name, tensor
