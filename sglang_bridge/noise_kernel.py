"""Draws the noise of `sglang_bridge.noise` inside one Triton kernel, which stores none of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(  # type: ignore[no-untyped-def]
    probs, keys, is_greedy, tokens, scores, size, picks: tl.constexpr, block: tl.constexpr
):
    """Scores one block of a row.

    If it `picks`, columns are tokens, and it writes only the block's best score and token.
    """
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = part * block + tl.arange(0, block)
    is_inside = columns < size
    ids = columns
    if not picks:
        ids = tl.load(tokens + columns, is_inside, other=0)
    key = tl.load(keys + row)
    bits = ids.to(tl.uint32) * 0x61C88647 + key.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD + (key >> 32).to(tl.uint32)
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    bits = (bits ^ (bits >> 15)) * 0x7FEB352D
    uniform = tl.abs(bits.to(tl.int32, bitcast=True).to(tl.float32)) * 2.0**-31
    uniform = tl.minimum(tl.maximum(uniform, 2.0**-32), 1 - 2.0**-24)
    rest = 1 - uniform
    draws = tl.where(tl.load(is_greedy + row) != 0, 1.0, uniform + (rest - 1) - tl.log(rest))
    own = tl.load(probs + row * size + columns, is_inside, other=-1.0).to(tl.float32) / draws
    if picks:
        place = row * tl.num_programs(1) + part
        tl.store(scores + place, tl.max(own, 0))
        # With NaN among them, the winner could be outside the row.
        tl.store(tokens + place, tl.minimum(part * block + tl.argmax(own, 0), size - 1))
    else:
        tl.store(scores + row * size + columns, own, is_inside)


def scores(probs: Tensor, keys: Tensor, is_greedy: Tensor, tokens: Tensor) -> Tensor:
    rows, size = probs.shape
    out = probs.new_empty(rows, size, dtype=torch.float32)
    inputs = (each.contiguous() for each in (probs, keys, is_greedy, tokens))
    _kernel[rows, triton.cdiv(size, _BLOCK)](*inputs, out, size, picks=False, block=_BLOCK)
    return out


def pick(probs: Tensor, keys: Tensor, is_greedy: Tensor) -> Tensor:
    rows, size = probs.shape
    grid = (rows, triton.cdiv(size, _BLOCK))
    tokens, best = (probs.new_empty(grid, dtype=dtype) for dtype in (torch.long, torch.float32))
    inputs = (each.contiguous() for each in (probs, keys, is_greedy))
    _kernel[grid](*inputs, tokens, best, size, picks=True, block=_BLOCK)
    return tokens.gather(1, best.argmax(1, keepdim=True))[:, 0]
