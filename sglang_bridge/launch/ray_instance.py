"""Starts a private Ray instance on loopback, or connects to a cluster."""

import logging
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import node, ray_constants

from sglang_bridge.environment import variables_set
from sglang_bridge.errors import EngineError
from sglang_bridge.launch.reaper import ProcessReaper

_VARIABLES = {
    # Despite its name, Ray's one switch for binding to loopback on every platform.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# Ray makes its folders writable by all, so they go inside a private one. Sockets need a short path.
_INNER = "r"


@contextmanager
def _stderr_to(file: Path) -> Iterator[None]:
    """Redirects file descriptor 2 to `file`, because Ray's C++ core bypasses `sys.stderr`."""
    with file.open("ab") as log, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Restores the caller's SIGTERM handler, which Ray replaces.

    The caller may rely on it to save a checkpoint.
    """
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _connect(address: str) -> None:
    try:
        with (
            mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True),
            _preserve_sigterm_handler(),
        ):
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise EngineError(
            f"Cannot join the Ray cluster at {address} ({error}). Run this on one of its nodes, "
            "and check `ray status`."
        ) from None


def start_private(home: Path, **options: Any) -> None:
    """Starts and joins an instance on loopback, in the private `home`. `options` go to Ray."""
    defaults: dict[str, Any] = {
        "log_to_driver": False,
        "logging_level": logging.ERROR,
        "object_store_memory": 100 * 2**20,  # weights never pass through it
    }
    with (
        variables_set(_VARIABLES),
        # Both are read at import. The second would upload the working directory.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True),
        # With dashboard and usage statistics off, this still queries cloud metadata services.
        mock.patch.object(node.Node, "start_api_server"),
        _preserve_sigterm_handler(),
    ):
        ray.init(
            "local", include_dashboard=False, _temp_dir=str(home / _INNER), **defaults | options
        )


def _keep_logs(logs: Path, log_dir: Path) -> None:
    """Replaces the symlink `log_dir` with its logs, which get no more rights than its folder."""
    log_dir.unlink()
    if logs.exists():
        allowed = log_dir.parent.stat().st_mode & 0o775
        for path in (logs, *logs.rglob("*")):
            with suppress(OSError):  # a worker may still be removing it
                if not path.is_symlink():
                    path.chmod(path.stat().st_mode & allowed)
        shutil.move(logs, log_dir)


@contextmanager
def ray_instance(
    log_dir: Path, address: str | None = None, gpus: Sequence[str] | None = None
) -> Iterator[None]:
    """Keeps this process connected to Ray for the duration of the block.

    An existing connection is left as it is. Otherwise this joins the cluster at `address`, or
    starts a local instance with its logs in `log_dir`. That one has only `gpus`, if they are given.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as cleanup:
        if address:
            _connect(address)
            cleanup.callback(ray.shutdown)
            yield
            return
        # Ray's sockets need a short path, so its logs are linked while it runs and moved after.
        home = Path(tempfile.mkdtemp(prefix="ray-"))
        cleanup.callback(shutil.rmtree, home, ignore_errors=True)
        logs = home / _INNER / "session_latest" / "logs"
        log_dir.symlink_to(logs)
        cleanup.callback(_keep_logs, logs, log_dir)

        others = set(psutil.Process().children())
        try:
            visible = {} if gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
            try:
                with _stderr_to(log_dir.with_suffix(".log")), variables_set(visible):
                    start_private(home, num_gpus=None if gpus is None else len(gpus))
            except Exception as error:  # Ray raises many kinds, and plain `Exception` too
                raise EngineError(
                    f"Ray did not start: {error!s:.500} Check that the host has free memory, and "
                    f"that {home.parent} (TMPDIR) has a short path and free space. Its logs are in "
                    f"{log_dir}."
                ) from None
            # Under a subreaper such as systemd, Ray's workers outlive a driver that is killed.
            started = set(psutil.Process().children()) - others
            cleanup.callback(ProcessReaper(process.pid for process in started).close)
            yield
        finally:
            ray.shutdown()
