"""Kills process trees and removes their files once their owner exits, even by SIGKILL.

The reaper is a detached process that watches a pipe from the owner, which the kernel closes however
the owner ends. It closes its standard output when it has cleaned up.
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

from sglang_bridge.environment import SHARED_MEMORY

# What SGLang, NCCL, torch and multiprocessing leave behind when killed.
_LEAKED = ("sglang_loads_", "sgl_shm_", "sem.mp-", "nccl-", "torch_")
_POLL_S = 1.0
_EXIT_DEADLINE_S = 60.0


class ProcessReaper:
    """Starts a reaper process for the trees under `pids` and for `folders`.

    It cleans up on `close`, when this process ends, or when all of `pids` have exited.
    """

    def __init__(self, pids: Iterable[int] = (), folders: Iterable[Path] = ()) -> None:
        arguments = json.dumps([list(pids), list(map(str, folders))])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # out of reach of Ctrl-C
        )

    def close(self) -> None:
        """Has the reaper clean up now, and waits until the processes and their files are gone."""
        if self._process.returncode is None:
            self._process.communicate(b"\n")  # a forked child could hold the pipe open


def _alive(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    alive = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process)
    return alive


def _mapped_inodes(process: psutil.Process) -> set[int]:
    """Returns the inodes of the files in `/dev/shm` that a process has mapped.

    Names would not do, because a semaphore is mapped under a different name than it keeps on disk.
    """
    lines = Path(f"/proc/{process.pid}/maps").read_bytes().splitlines()
    return {int(line.split()[4]) for line in lines if b" /dev/shm/" in line}


def _watch(roots: set[psutil.Process]) -> tuple[set[psutil.Process], set[int]]:
    """Waits until it is time to clean up, and returns the live processes and mapped inodes.

    Both are collected while the processes run, because they cannot be found after a crash.
    """
    tree, inodes, owner_is_done = set(roots), set(), False
    while True:
        for root in _alive(roots):
            with suppress(psutil.NoSuchProcess):
                tree.update(root.children(recursive=True))
        tree = _alive(tree)
        for process in tree:
            with suppress(OSError):
                inodes |= _mapped_inodes(process)
        if owner_is_done or (roots and not tree & roots):
            return tree, inodes
        owner_is_done = bool(select.select([sys.stdin], [], [], _POLL_S)[0])


def _clean_up_after(pids: list[int], folders: list[str]) -> None:
    roots = set()
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            roots.add(psutil.Process(pid))
    tree, inodes = _watch(roots)
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_DEADLINE_S
    while _alive(tree) and time.monotonic() < deadline:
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
