"""A process's surroundings: its environment variables, and where shared memory is."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets `variables` within the block, and touches no others.

    `mock.patch.dict` empties and refills the whole environment, under any thread that reads it.
    """
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
