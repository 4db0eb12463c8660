"""Runs an engine as a process tree that cannot outlive its owner."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import Protocol

from sglang_bridge.environment import SHARED_MEMORY
from sglang_bridge.errors import EngineError
from sglang_bridge.launch.ports import reserve_ports
from sglang_bridge.launch.reaper import ProcessReaper
from sglang_bridge.launch.spec import EngineSpec
from sglang_bridge.processes import stopped_process

START_DEADLINE_S = 1800.0
_EXIT_DEADLINE_S = 10.0
_LINES_KEPT = 400
_READY = "The server is fired up"
_ERROR_LINE = re.compile(r"[\w.]*(Error|Exception)\b(:|$)|\S+: error: |specroll cannot hook")


class Server(Protocol):
    """The part of `subprocess.Popen` that `EngineProcess` uses."""

    pid: int

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...


Spawn = Callable[[list[str], dict[str, str], Path | None], Server]


def spawn_server(flags: list[str], variables: dict[str, str], log: Path | None) -> Server:
    """Starts `sglang_bridge.server` in a new session, with its output in `log` or in a pipe."""
    with open(log, "ab") if log else nullcontext(subprocess.PIPE) as output:
        return subprocess.Popen(
            # -P: a `draft.py` in the working directory must not shadow the package.
            [sys.executable, "-P", "-m", "sglang_bridge.server", *flags],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the owner to handle
        )


def _own_error(lines: Iterable[str]) -> str | None:
    """Returns the last exception in an engine's output, unless it became ready after that."""
    recent = takewhile(lambda line: _READY not in line, reversed(list(lines)))
    return next(filter(_ERROR_LINE.match, recent), None)


def _make_scratch_dir(model: Path) -> Path:
    """Creates the engine's temporary folder, in shared memory if a staged push fits there.

    Containers often have only 64 MB of shared memory.
    """
    checkpoint_bytes = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    # A float32 engine's weights are twice a 16-bit checkpoint, and the draft comes on top.
    fits = shutil.disk_usage(SHARED_MEMORY).free > 3 * checkpoint_bytes
    return Path(tempfile.mkdtemp(prefix="specroll-", dir=SHARED_MEMORY if fits else None))


class EngineProcess:
    """One engine process tree, which the constructor starts.

    Its output goes to `log`, or else to standard error. Port 0 picks a free port.
    """

    def __init__(
        self, spec: EngineSpec, log: Path | None, port: int = 0, spawn: Spawn = spawn_server
    ) -> None:
        self._log = log
        with ExitStack() as on_error:
            port, self._reservation = reserve_ports(spec.host, port)
            on_error.enter_context(self._reservation)
            self._url = f"http://{spec.host}:{port}"
            scratch = _make_scratch_dir(spec.model)
            on_error.callback(shutil.rmtree, scratch)
            self._server = spawn(spec.flags(port, scratch), spec.environment(scratch), log)
            on_error.callback(self._server.kill)
            self._reaper = ProcessReaper([self._server.pid], [scratch])
            on_error.pop_all()
        self._recent: deque[str] = deque(maxlen=_LINES_KEPT)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def _relay_output(self) -> None:
        """Copies an engine's output to standard error, if it has no log, and keeps the end."""
        for line in getattr(self._server, "stdout", None) or ():
            self._recent.append(line.decode(errors="replace").rstrip())
            with suppress(OSError):  # the engine must not block on a closed stream
                os.write(2, line)

    @property
    def is_alive(self) -> bool:
        return self._server.poll() is None

    @property
    def stopped(self) -> str | None:
        """What shows that the engine has stopped without exiting, if it has."""
        return stopped_process(self._server.pid)

    def check_alive(self) -> None:
        """Raises `EngineError`, which ends with the engine's own error, if it has exited."""
        if (status := self._server.poll()) is None:
            return
        self._relay.join(1)
        message, lines = f"The engine at {self._url} exited with status {status}.", [*self._recent]
        if self._log:
            lines = self._log.read_text(errors="replace").splitlines()[-_LINES_KEPT:]
            message += "\n  ".join([f" The end of {self._log}:", *lines[-12:]])
        if error := _own_error(lines):
            message += ("\n" if self._log else " ") + f"Its error was: {error}"
        if any("trust_remote_code=True" in line for line in lines):  # as transformers puts it
            message += "\nIf you trust the model's code, add --trust-remote-code to engine.flags."
        raise EngineError(message)

    def wait_until_ready(self) -> str:
        """Waits until the engine answers `/health`, and returns its URL."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + START_DEADLINE_S
        while time.monotonic() < deadline:
            self.check_alive()
            with suppress(OSError), direct.open(f"{self._url}/health", timeout=30):
                return self._url
            time.sleep(0.1)
        raise EngineError(f"{self._url} was not ready after {START_DEADLINE_S:g} s; see its log.")

    def close(self) -> None:
        """Kills the engine, and waits until its processes and files are gone."""
        self._reaper.close()
        # Its last threads can hold the port for a moment after the process looks dead.
        deadline = time.monotonic() + _EXIT_DEADLINE_S
        while self.is_alive and time.monotonic() < deadline:
            time.sleep(0.01)
        self._reservation.close()
