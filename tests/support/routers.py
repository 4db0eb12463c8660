"""The stock sglang-router, on loopback."""

import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.launch.ports import reserve_ports

HOST = "127.0.0.1"


@contextmanager
def router_for(engines, *, disaggregated=False):
    """With `disaggregated`, the two engines are registered for prefill and for decode."""
    (port, held), (metrics_port, also_held) = reserve_ports(HOST, 0), reserve_ports(HOST, 0)
    urls = [engine.url for engine in engines]
    flags = ["--host", HOST, "--port", str(port), "--policy", "round_robin"]
    if disaggregated:
        flags += ["--pd-disaggregation", "--prefill", urls[0], "--decode", urls[1]]
    else:
        flags += ["--worker-urls", *urls]
    flags += ["--prometheus-host", HOST, "--prometheus-port", str(metrics_port)]
    command = [sys.executable, "-m", "sglang_router.launch_router", *flags]
    with held, also_held, subprocess.Popen(command) as process:
        client = EngineClient(f"http://{HOST}:{port}")
        try:
            while True:
                assert process.poll() is None, "The router has exited."
                with suppress(EngineError):
                    if len(asyncio.run(client.get("workers"))["workers"]) == len(urls):
                        if not disaggregated:
                            asyncio.run(client.generate([1], max_new_tokens=1))
                        break
                time.sleep(0.2)
            yield client
        finally:
            process.kill()
