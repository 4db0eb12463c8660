"""The stock sglang-router, on loopback."""

import asyncio
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextmanager
def router_for(engines, *, disaggregated=False):
    """With `disaggregated`, the two engines are registered for prefill and for decode."""
    port, urls = _free_port(), [engine.url for engine in engines]
    flags = ["--host", "127.0.0.1", "--port", port, "--policy", "round_robin"]
    if disaggregated:
        flags += ["--pd-disaggregation", "--prefill", urls[0], "--decode", urls[1]]
    else:
        flags += ["--worker-urls", *urls]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", _free_port()]
    with subprocess.Popen([sys.executable, "-m", "sglang_router.launch_router", *flags]) as process:
        client = EngineClient(f"http://127.0.0.1:{port}")
        try:
            while process.poll() is None:
                with suppress(EngineError):
                    if len(asyncio.run(client.get("workers"))["workers"]) == len(urls):
                        if not disaggregated:
                            asyncio.run(client.generate([1], max_new_tokens=1))
                        break
                time.sleep(0.2)
            yield client
        finally:
            process.kill()
