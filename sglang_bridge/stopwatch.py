"""Times work on a device, without making the host wait for it."""

import time
from typing import Any, Self

import torch


class Stopwatch:
    """Times a block. On a GPU it times the kernels that the block queues, by two events."""

    def __init__(self, device: str) -> None:
        self._module = None if device == "cpu" else torch.get_device_module(device)

    def _now(self) -> Any:
        if self._module is None:
            return time.perf_counter()
        event = self._module.Event(enable_timing=True)
        event.record()
        return event

    def __enter__(self) -> Self:
        self._start = self._now()
        return self

    def __exit__(self, *error: object) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        """Returns the block's duration. Ask once its results have arrived, or this waits."""
        if self._module is None:
            return float(self._end - self._start)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000
