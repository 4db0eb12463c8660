"""Ends process trees and removes their files once their owner is gone, however the owner went.

The janitor is a detached process that watches a pipe from the owner, which the kernel closes even
after SIGKILL. It closes its own output when all is clean.
"""

import json
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

SHARED_MEMORY = Path("/dev/shm")
# What SGLang, NCCL and multiprocessing leave behind when killed.
_LEAKED = ("sglang_loads_", "sgl_shm_", "sem.mp-", "nccl-")
_POLL_S = 1.0
_EXIT_DEADLINE_S = 60.0


class ProcessReaper:
    def __init__(self, pids: Iterable[int] = (), folders: Iterable[Path] = ()) -> None:
        orders = json.dumps([list(pids), list(map(str, folders))])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, orders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # out of reach of Ctrl-C
        )

    def close(self) -> None:
        """Returns once the processes and their files are gone."""
        if self._process.returncode is None:
            self._process.communicate(b"\n")  # a fork of ours could hold the pipe open


def _alive(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    alive = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process)
    return alive


def _mapped_inodes(process: psutil.Process) -> set[int]:
    """By inode, because a semaphore is mapped under another name than the one that it keeps."""
    lines = Path(f"/proc/{process.pid}/maps").read_bytes().splitlines()
    return {int(line.split()[4]) for line in lines if b" /dev/shm/" in line}


def _watch(roots: set[psutil.Process]) -> tuple[set[psutil.Process], set[int]]:
    """Notes descendants and their shared memory while they live: a crash leaves nobody to ask."""
    family, inodes, released = set(roots), set(), False
    while True:
        for root in _alive(roots):
            with suppress(psutil.NoSuchProcess):
                family.update(root.children(recursive=True))
        family = _alive(family)
        for process in family:
            with suppress(OSError):
                inodes |= _mapped_inodes(process)
        if released or (roots and not family & roots):
            return family, inodes
        released = bool(select.select([sys.stdin], [], [], _POLL_S)[0])


def _clean_up_after(pids: list[int], folders: list[str]) -> None:
    roots = set()
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            roots.add(psutil.Process(pid))
    family, inodes = _watch(roots)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_DEADLINE_S
    while _alive(family) and time.monotonic() < deadline:
        time.sleep(0.05)
    for entry in os.scandir(SHARED_MEMORY):
        if entry.name.startswith(_LEAKED) and entry.inode() in inodes:
            Path(entry.path).unlink(missing_ok=True)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    if os.fork():  # Ray kills the direct children of a worker that exits
        os._exit(0)
    _clean_up_after(*json.loads(sys.argv[1]))
