"""Two hosts on one machine: network namespaces with a cable between them, and no way out."""

import ctypes
import os
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

_NEW_MOUNTS, _NETWORK = 0x20000, 0x40000000


def _libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), function)


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    def enter(self):
        """Moves this thread, and whatever it starts."""
        with open(f"/run/netns/{self.name}") as namespace:
            _libc("setns", namespace.fileno(), _NETWORK)

    def enter_with_own_disk(self, *folders):
        """The folders, by default the staging folder, keep their names but are shared no more."""
        self.enter()
        _libc("unshare", _NEW_MOUNTS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        for folder in folders or [os.environ["SPECROLL_STAGING_DIR"]]:
            subprocess.run(["mount", "-t", "tmpfs", "own", folder], check=True)

    def is_here(self):
        return os.path.samefile(f"/run/netns/{self.name}", "/proc/self/ns/net")

    def run(self, work, *arguments, **options):
        with ThreadPoolExecutor(1, initializer=self.enter) as thread:
            return thread.submit(work, *arguments, **options).result()

    def set_cable(self, state):
        _ip(f"-n {self.name} link set cable {state}")


@contextmanager
def two_hosts():
    hosts = [Host(f"specroll-{uuid.uuid4().hex[:8]}", f"192.0.2.{number}") for number in (1, 2)]
    with ExitStack() as namespaces:
        for host in hosts:
            try:
                _ip(f"netns add {host.name}")
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("needs iproute2, and the right to make network namespaces")
            namespaces.callback(_ip, f"netns delete {host.name}")
        _ip(f"-n {hosts[0].name} link add cable type veth peer name cable netns {hosts[1].name}")
        for host in hosts:
            _ip(f"-n {host.name} address add {host.address}/30 dev cable")
            _ip(f"-n {host.name} link set lo up")
            host.set_cable("up")
        yield hosts
