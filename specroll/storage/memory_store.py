"""Keeps pickled values for other processes, as the state of a Ray actor.

It never unpickles them, so its process starts without importing torch.
"""

from collections import defaultdict, deque
from collections.abc import Sequence


class MemoryStore:
    """Holds versioned values, queues, and the last `batches_kept` batches of keyed values."""

    def __init__(self, batches_kept: int) -> None:
        self._values: dict[str, tuple[int, bytes]] = {}
        self._queues: dict[str, list[bytes]] = defaultdict(list)
        self._batches: deque[dict[bytes, bytes]] = deque(maxlen=batches_kept)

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

    def add_batch(self, batch: dict[bytes, bytes]) -> None:
        self._batches.appendleft(batch)

    def look_up(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Returns each key's value in the newest batch that has it, or None."""
        return [next((b[key] for b in self._batches if key in b), None) for key in keys]
