"""Finds the processes and shared-memory files that a command leaves behind."""

import ctypes
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def _descendants():
    alive = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process)
    return alive


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


@dataclass(frozen=True)
class ResourceUsage:
    memory_bytes: int
    files: int
    shared_bytes: int
    """In all of /dev/shm, where a file that is deleted and still mapped counts too."""

    @classmethod
    def of(cls, *processes):
        memory = sum(process.memory_full_info().uss for process in processes)
        files = sum(process.num_fds() for process in processes)
        return cls(memory, files, shutil.disk_usage("/dev/shm").used)


class Leftovers:
    def __init__(self):
        # Orphans become our children, so a process cannot hide by detaching itself.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._processes = _descendants()
        self._files = set(os.listdir("/dev/shm"))

    def processes(self):
        return _descendants() - self._processes

    def engine_processes(self):
        """By command line: SGLang's process titles can silently fail to be set."""
        alive, found = self.processes(), set()
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                if "sglang_bridge.server" in process.cmdline():
                    found |= {process, *process.children()}
        return found & alive

    def files(self):
        return set(os.listdir("/dev/shm")) - self._files

    def removed_files(self):
        return self._files - set(os.listdir("/dev/shm"))

    def remaining(self, timeout_s=60):
        deadline = time.monotonic() + timeout_s
        while (left := self.processes() | self.files()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return left

    def kill(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
