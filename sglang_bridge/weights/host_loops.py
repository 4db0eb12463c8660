"""Compiled loops that read weights in host memory once, where torch would need several passes."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Change = tuple[Tensor, Tensor, Tensor]
"""A tensor, with ascending flat positions in it and the values to write there."""
T = TypeVar("T")

LEAST_BYTES = 2**20
"""Smaller tensors are left to torch, so that a process with no others need compile nothing."""
_PIECE_BYTES = 8 * 2**20
_CACHED_ROWS = 64
_FLAGS = 4096
_BYTE_NUMBERS = np.uint64(0x0001020304050607)
"""Times a word with a 1 in one byte, it has that byte's number in its top byte."""


def is_suited(tensor: Tensor) -> bool:
    """Returns whether these loops are the way to read or write a tensor."""
    return tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= LEAST_BYTES


@cache
def _compiled(loop: Callable[..., Any]) -> Any:
    import numba

    return numba.njit(loop, nogil=True)


@cache
def _threads(process: int, count: int) -> ThreadPoolExecutor:
    """A forked process needs its own. Numba's threads would end it, or any that shares them."""
    return ThreadPoolExecutor(count)


def _run(loop: Callable[..., T], calls: Iterable[Sequence[object]]) -> list[T]:
    """Runs all calls to their end even if one fails, so that none writes after the error."""
    threads = _threads(os.getpid(), torch.get_num_threads())
    running = [threads.submit(_compiled(loop), *arguments) for arguments in calls]
    wait(running)
    return [one.result() for one in running]


def _add_up(grid: Array, rows: Array) -> Array:
    columns, quarter = np.zeros(grid.shape[1], np.uint64), len(grid) // 4
    for first in range(quarter):  # four streams keep the memory busier than one
        one, two = grid[first], grid[first + quarter]
        three, four = grid[first + 2 * quarter], grid[first + 3 * quarter]
        a = b = c = d = np.uint64(0)
        for at in range(len(columns)):
            w, x, y, z = one[at], two[at], three[at], four[at]
            a, b, c, d = a + w, b + x, c + y, d + z
            columns[at] += w + x + y + z
        for number, total in enumerate((a, b, c, d)):
            rows[first + number * quarter] = total
    for row in range(4 * quarter, len(grid)):
        rows[row] = np.uint64(0)
        for at in range(len(columns)):
            rows[row] += grid[row, at]
            columns[at] += grid[row, at]
    return columns


def grid_sums(grids: Sequence[Tensor]) -> list[Array]:
    """Returns the wrapping row sums and then the column sums of each `int64` matrix."""
    found, calls, places = [], [], []
    for grid in grids:
        words, (height, width) = grid.numpy().view(np.uint64), grid.shape
        found.append(sums := np.zeros(height + width, np.uint64))
        step = _PIECE_BYTES // words[0].nbytes
        for start in range(0, height, step):
            calls.append((words[start : start + step], sums[start:]))
            places.append(sums[height:])
    for place, columns in zip(places, _run(_add_up, calls), strict=True):
        place += columns
    return found


def _overwrite(new: Array, old: Array, offset: int) -> tuple[Array, Array]:
    flags, groups = np.zeros(_FLAGS, np.uint8), np.empty(_FLAGS // 8, np.uint32)
    words = flags.view(np.uint64)
    positions = np.empty(_FLAGS + len(new) // 32, np.int32)
    values, count = np.empty(len(positions), new.dtype), 0
    for start in range(0, len(new), _FLAGS):
        if count + _FLAGS > len(positions):
            positions = np.concatenate((positions, positions))
            values = np.concatenate((values, values))
        ours, theirs = new[start : start + _FLAGS], old[start : start + _FLAGS]
        flags[len(ours) :] = 0
        for at in range(len(ours)):
            flags[at] = ours[at] != theirs[at]
        changed = np.uint64(0)
        for group in range(len(words)):  # with no branch, which would often be mispredicted
            groups[changed] = group
            changed += np.uint64(words[group] != 0)
        for group in groups[:changed]:
            word = words[group]
            while word:
                rest = word & (word - np.uint64(1))
                place = np.uint64(8 * group) + ((word ^ rest) * _BYTE_NUMBERS >> np.uint64(56))
                values[count] = theirs[place] = ours[place]
                positions[count] = np.uint64(offset + start) + place
                count, word = count + 1, rest
    return positions[:count], values[:count]


def overwrite(news: Sequence[Tensor], olds: Sequence[Tensor]) -> tuple[list[int], Tensor, Tensor]:
    """Writes flat integer tensors over others.

    It returns how many elements changed in each, and the positions and new values of them all.
    """
    step = _PIECE_BYTES // news[0].itemsize
    starts = [range(0, len(new), step) for new in news]
    calls = (
        (new.numpy()[start : start + step], old.numpy()[start : start + step], start)
        for new, old, own in zip(news, olds, starts, strict=True)
        for start in own
    )
    positions, values = zip(*_run(_overwrite, calls), strict=True)
    lengths = map(len, positions)
    counts = [sum(islice(lengths, len(own))) for own in starts]
    all_positions, all_values = (np.concatenate(parts) for parts in (positions, values))
    return counts, torch.from_numpy(all_positions), torch.from_numpy(all_values)


def _put(flat: Array, positions: Array, values: Array) -> None:
    for at in range(len(positions)):
        flat[min(np.uint64(positions[at]), np.uint64(len(flat) - 1))] = values[at]


def put(changes: Iterable[Change]) -> None:
    """Writes values at positions in integer tensors. One that is out of range means the last."""
    _run(_put, ([part.view(-1).numpy() for part in change] for change in changes))


def _put_and_add_up(
    add_up: Callable[..., Array], grid: Array, flat: Array, positions: Array, values: Array
) -> Array:
    height, per_row = len(grid), grid.shape[1] * grid.itemsize // flat.itemsize
    sums, at = np.zeros(height + grid.shape[1], np.uint64), 0
    for row in range(0, height, _CACHED_ROWS):
        below = row + _CACHED_ROWS
        start, end = row * per_row, below * per_row if below < height else len(flat)
        while at < len(positions) and positions[at] < end:
            # A damaged position must not reach a row that has been read.
            flat[np.uint64(max(positions[at], start))] = values[at]
            at += 1
        sums[height:] += add_up(grid[row:below], sums[row:])
    return sums


def sums_after(grids: Sequence[Tensor], changes: Sequence[Change]) -> list[Array]:
    """Changes integer tensors, and returns the `grid_sums` of the grids that view them.

    It reads a few rows back as soon as it has written them, while they are in the cache.
    """
    calls = (
        (_compiled(_add_up), grid.numpy().view(np.uint64), *(t.view(-1).numpy() for t in change))
        for grid, change in zip(grids, changes, strict=True)
    )
    return _run(_put_and_add_up, calls)
