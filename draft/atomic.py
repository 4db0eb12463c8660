"""Writes files and folders under a temporary name, so that a reader never sees half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PARTIAL = ".partial"


def _set_mode(file: Path, like: int) -> None:
    """Gives a file the rights that the umask allows. safetensors leaves only the owner's."""
    with suppress(OSError):  # some filesystems have no modes
        file.chmod(like & 0o666)


@contextmanager
def atomic_file(file: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `file` if the block succeeds."""
    partial = file.with_name(_PARTIAL)
    try:
        partial.unlink(missing_ok=True)
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        _set_mode(partial, mode)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which replaces `folder` once all its files are on disk."""
    partial = folder.with_name(_PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)  # left by a writer that was killed
    try:
        partial.mkdir(parents=True)
        yield partial
        for weights in partial.rglob("*.safetensors"):
            _set_mode(weights, partial.stat().st_mode)
        for path in [*partial.rglob("*"), partial]:
            _fsync(path)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
        _fsync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
