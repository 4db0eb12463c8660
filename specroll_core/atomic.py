"""Writes files and folders under a temporary name, so that a reader never sees half of one.

Each writer has a scratch folder of its own, which it keeps locked. One that is not locked was left
by a writer that was killed, and the next writer removes it.
"""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PARTIAL = ".partial"
"""How the name of a scratch folder begins."""
_LOCK = ".writer"


def lock(file: IO[str]) -> bool:
    """Locks an open file until it is closed, and returns False if its filesystem has no locks.

    Raises `BlockingIOError` if someone else has the lock, or had it and has removed the file.
    """
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    if not os.fstat(file.fileno()).st_nlink:
        raise BlockingIOError
    return True


def _remove_abandoned(parent: Path) -> None:
    for marker in list(parent.glob(f"{PARTIAL}-*/{_LOCK}")):
        with suppress(OSError), marker.open("r+") as file:
            if marker.stat().st_size and lock(file):  # it is empty until its writer has the lock
                shutil.rmtree(marker.parent)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    with suppress(OSError):  # another writer's folder may go while it is being listed
        _remove_abandoned(path.parent)
    scratch = path.with_name(f"{PARTIAL}-{secrets.token_hex(8)}")
    scratch.mkdir()
    try:
        with (scratch / _LOCK).open("x") as marker:
            lock(marker)
            marker.truncate(1)
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _set_mode(file: Path, like: Path) -> None:
    """Gives a file the rights that the umask allows. safetensors leaves only the owner's."""
    with suppress(OSError):  # some filesystems have no modes
        file.chmod(like.stat().st_mode & 0o666)


@contextmanager
def atomic_file(file: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `file` if the block succeeds."""
    with _scratch_beside(file) as scratch:
        partial = scratch / "new"
        yield partial
        _set_mode(partial, scratch)
        partial.replace(file)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace_folder(new: Path, folder: Path) -> None:
    """Renames `new` to `folder`, and moves whatever has that name beside `new`, in one piece."""
    while True:
        try:
            new.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        else:
            return
        with suppress(FileNotFoundError):  # another writer has moved it
            folder.rename(new.with_name(secrets.token_hex(8)))


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which replaces `folder` once all its files are on disk."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _scratch_beside(folder) as scratch:
        partial = scratch / "new"
        partial.mkdir()
        yield partial
        for weights in partial.rglob("*.safetensors"):
            _set_mode(weights, scratch)
        for path in [*partial.rglob("*"), partial]:
            _fsync(path)
        _replace_folder(partial, folder)
        _fsync(folder.parent)
