"""Keeps pickled values for other processes, as the state of a Ray actor.

It never unpickles them, so its process starts without importing torch.
"""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

_CHECKS_BEFORE_EXIT = 10


def _exit_without(server: tuple[str, int], linger_s: float) -> None:
    """Ends this process once nothing has listened at an address for `linger_s`."""
    misses = 0
    while misses < _CHECKS_BEFORE_EXIT:
        time.sleep(linger_s / _CHECKS_BEFORE_EXIT)
        try:
            socket.create_connection(server, timeout=10).close()
            misses = 0
        except OSError:
            misses += 1
    os._exit(0)


class MemoryStore:
    """Holds versioned values, queues, and the last few batches of keyed values.

    A store that belongs to no job is given a `server`, and ends `linger_s` after that does.
    """

    def __init__(self, server: tuple[str, int] | None, linger_s: float) -> None:
        if server:
            threading.Thread(target=_exit_without, args=[server, linger_s], daemon=True).start()
        self._writer: str | None = None
        self._values: dict[str, tuple[int, bytes]] = {}
        self._queues: dict[str, list[bytes]] = defaultdict(list)
        self._batches: list[dict[bytes, bytes]] = []

    def take_over(self, writer: str, names: Sequence[str]) -> None:
        """Forgets these values if another writer stored them, so that their versions start anew."""
        if writer != self._writer:
            for name in names:
                self._values.pop(name, None)
        self._writer = writer

    def put(self, name: str, value: bytes, version: int | None = None) -> None:
        """Stores a value, unless it has a version and the stored one's is as high."""
        if version is None or name not in self._values or version > self._values[name][0]:
            self._values[name] = (version or 0, value)

    def get(self, name: str, known_version: int | None = None) -> bytes | None:
        """Returns a value, or None if there is none or the caller has its version."""
        version, value = self._values.get(name, (None, None))
        return None if version == known_version else value

    def missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._values]

    def append(self, name: str, value: bytes) -> None:
        self._queues[name].append(value)

    def drain(self, name: str) -> list[bytes]:
        return self._queues.pop(name, [])

    def add_batch(self, batch: dict[bytes, bytes], batches_kept: int) -> None:
        self._batches = [batch, *self._batches][:batches_kept]

    def look_up(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Returns each key's value in the newest batch that has it, or None."""
        return [next((b[key] for b in self._batches if key in b), None) for key in keys]
