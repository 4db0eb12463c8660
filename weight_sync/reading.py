"""Prepares a model's buckets for sending, one ahead of the bucket that is being sent."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch

from sglang_bridge.protocol import Layout
from sglang_bridge.weights.tensors import Tensors, dtype_named
from weight_sync.delta import DeltaEncoder, Patch
from weight_sync.verify import Expectation

T = TypeVar("T")


@dataclass(frozen=True)
class Bucket:
    """Some of a model's tensors, with what was found out about them."""

    tensors: Tensors
    peaks: Mapping[str, float]
    patch: Patch | None


def narrowed(tensors: Tensors, layouts: Sequence[Layout]) -> Tensors:
    """Casts each wide tensor that all engines would cast to the same 16-bit float."""

    def cast(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not (layouts and tensor.is_floating_point() and tensor.itemsize > 2):
            return tensor
        if any(name in layout.unsliced or name not in layout.positions for layout in layouts):
            return tensor
        held = {layout.shards[at].dtype for layout in layouts for at in layout.positions[name]}
        return tensor.to(dtype_named(*held)) if held in ({"bfloat16"}, {"float16"}) else tensor

    return {name: cast(name, tensor) for name, tensor in tensors.items()}


def prepared(
    buckets: Iterable[Tensors],
    expected: Expectation,
    *,
    check: bool,
    narrow_for: Sequence[Layout],
    encoder: DeltaEncoder | None,
) -> Iterator[Bucket]:
    """Yields buckets in the dtypes of `narrow_for`. With `check`, they are added to `expected`."""
    if encoder:
        encoder.begin()
    for bucket in buckets:
        tensors = narrowed(bucket, narrow_for)
        if check:
            expected.digest(tensors)
        patch = encoder.encode(tensors, expected.of(tensors)) if encoder else None
        unread = bucket.keys() - (patch.finite if patch else ())
        peaks = expected.screen({n: t for n, t in bucket.items() if n in unread}) if check else {}
        bucket.clear()
        yield Bucket(tensors, peaks, patch)


async def read_ahead(items: Iterator[T], device: torch.device | None) -> AsyncGenerator[T, None]:
    """Yields `items`, while a thread computes the next on `device`. None means no thread."""
    if device is None:
        for inline in items:
            yield inline
        return
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def advance() -> T | None:
        with torch.cuda.device(device) if stream else nullcontext(), torch.cuda.stream(stream):
            return next(items, None)

    with ThreadPoolExecutor(1) as thread:  # whose exit waits, so that `items` can be used again
        coming = thread.submit(advance)
        while (item := await asyncio.wrap_future(coming)) is not None:
            coming = thread.submit(advance)
            yield item
