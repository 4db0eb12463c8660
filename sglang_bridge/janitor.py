"""Ends an engine and removes its files once its owner is gone, however the owner went.

`python -m sglang_bridge.janitor PID SCRATCH` waits until standard input closes, which the kernel
sees to even after SIGKILL. PID leads the engine's process group. Standard output closes when all
is clean.
"""

import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

SHARED_MEMORY = Path("/dev/shm")
# What SGLang, NCCL and multiprocessing leave behind when killed.
_LEAKED = ("sglang_loads_", "sgl_shm_", "sem.mp-", "nccl-")
_POLL_S = 1.0
_EXIT_DEADLINE_S = 60.0


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _members(group: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.NoSuchProcess):
            if os.getpgid(pid) == group and _is_alive(process := psutil.Process(pid)):
                members.append(process)
    return members


def _mapped_inodes(processes: list[psutil.Process]) -> set[int]:
    """By inode, because a semaphore is mapped under another name than the one that it keeps."""
    inodes = set()
    for process in processes:
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/maps").read_bytes().splitlines()
            inodes |= {int(line.split()[4]) for line in lines if b" /dev/shm/" in line}
    return inodes


def _watch(group: int) -> set[int]:
    """Notes the engine's shared memory while it lives: a crash leaves nobody to ask."""
    inodes: set[int] = set()
    released = False
    while members := _members(group):
        inodes |= _mapped_inodes(members)
        if released or group not in {member.pid for member in members}:
            break
        released = bool(select.select([sys.stdin], [], [], _POLL_S)[0])
    return inodes


def clean_up_after(group: int, scratch: Path) -> None:
    inodes = _watch(group)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + _EXIT_DEADLINE_S
    while _members(group) and time.monotonic() < deadline:
        time.sleep(0.05)
    for entry in os.scandir(SHARED_MEMORY):
        if entry.name.startswith(_LEAKED) and entry.inode() in inodes:
            Path(entry.path).unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    if os.fork() == 0:  # Ray kills the direct children of a worker that exits
        clean_up_after(int(sys.argv[1]), Path(sys.argv[2]))
