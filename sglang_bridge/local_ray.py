"""A private Ray instance on loopback."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ray
from ray._private import node, ray_constants

_VARIABLES = {
    # Despite its name, Ray's one switch for binding to loopback on every platform.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def ray_instance(log_dir: Path) -> Iterator[None]:
    """Starts Ray with its logs in `log_dir`, unless the caller is connected to one already."""
    if ray.is_initialized():
        yield
        return
    # Ray's sockets need a short path, so its logs are linked while it runs and moved afterwards.
    home = Path(tempfile.mkdtemp(prefix="ray-"))
    logs = home / "session_latest" / "logs"
    log_dir.symlink_to(logs)
    try:
        with (
            mock.patch.dict(os.environ, _VARIABLES),
            # Both are read at import. The second would upload the working directory.
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True),
            # With dashboard and usage statistics off, this still queries cloud metadata services.
            mock.patch.object(node.Node, "start_api_server"),
        ):
            ray.init(
                address="local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                object_store_memory=100 * 2**20,  # weights never pass through it
                _temp_dir=str(home),
            )
        yield
    finally:
        ray.shutdown()
        log_dir.unlink()
        if logs.exists():
            shutil.move(logs, log_dir)
        shutil.rmtree(home, ignore_errors=True)
