"""Runs an engine as a process tree that cannot outlive its owner."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol

from sglang_bridge.errors import EngineError
from sglang_bridge.launch.reaper import SHARED_MEMORY, ProcessReaper
from sglang_bridge.launch.spec import EngineSpec

START_DEADLINE_S = 1800.0
_EXIT_DEADLINE_S = 10.0


class Server(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...


Spawn = Callable[[list[str], dict[str, str], Path | None], Server]


def spawn_server(flags: list[str], variables: dict[str, str], log: Path | None) -> Server:
    with open(log or os.dup(2), "ab") as output:
        return subprocess.Popen(
            # -P: a `draft.py` in the working directory must not shadow our package.
            [sys.executable, "-P", "-m", "sglang_bridge.server", *flags],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for the owner to handle
        )


def _reserve_port(host: str, port: int) -> socket.socket:
    """Bound but not listening: the engine can bind it too, and no request for a free port gets it.

    Otherwise gloo can take the port while the engine loads, and would then pass for the engine.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reservation.bind((host, port))
    except OSError as error:
        reservation.close()
        raise EngineError(f"Cannot use port {port}: {error.strerror}. Choose another.") from None
    return reservation


def _make_scratch(model: Path) -> Path:
    """In shared memory if a staged push fits there; containers often have only 64 MB."""
    checkpoint_bytes = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    # A float32 policy is twice its 16-bit checkpoint, and the draft comes on top.
    fits = shutil.disk_usage(SHARED_MEMORY).free > 3 * checkpoint_bytes
    return Path(tempfile.mkdtemp(prefix="specroll-", dir=SHARED_MEMORY if fits else None))


class EngineProcess:
    """Starts an engine. Its output goes to `log`, or else to standard error."""

    def __init__(
        self, spec: EngineSpec, log: Path | None, port: int = 0, spawn: Spawn = spawn_server
    ) -> None:
        self._log = log
        with ExitStack() as unguarded:
            self._reservation = unguarded.enter_context(_reserve_port(spec.host, port))
            port = self._reservation.getsockname()[1]
            self._url = f"http://{spec.host}:{port}"
            scratch = _make_scratch(spec.model)
            unguarded.callback(shutil.rmtree, scratch)
            self._server = spawn(spec.flags(port, scratch), spec.environment(scratch), log)
            unguarded.callback(self._server.kill)
            self._reaper = ProcessReaper([self._server.pid], [scratch])
            unguarded.pop_all()

    @property
    def is_alive(self) -> bool:
        return self._server.poll() is None

    def check_alive(self) -> None:
        if (status := self._server.poll()) is not None:
            message = f"The engine at {self._url} exited with status {status}."
            if self._log:
                tail = self._log.read_text(errors="replace").splitlines()[-12:]
                message += "\n  ".join([f" The end of {self._log}:", *tail])
            raise EngineError(message)

    def wait_until_ready(self) -> str:
        """Returns the engine's URL."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + START_DEADLINE_S
        while time.monotonic() < deadline:
            self.check_alive()
            with suppress(OSError), direct.open(f"{self._url}/health", timeout=30):
                return self._url
            time.sleep(0.1)
        raise EngineError(f"{self._url} was not ready after {START_DEADLINE_S:g} s; see its log.")

    def close(self) -> None:
        """Returns once the engine's processes and files are gone."""
        self._reaper.close()
        # Its last threads can hold the port for a moment after the process looks dead.
        deadline = time.monotonic() + _EXIT_DEADLINE_S
        while self.is_alive and time.monotonic() < deadline:
            time.sleep(0.01)
        self._reservation.close()
