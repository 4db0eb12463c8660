"""Adds a route that says, without the scheduler's help, whether the engine is stopped or paused."""

import os
import sys
from typing import Any

from sglang_bridge.hooks import Hook
from sglang_bridge.processes import stopped_process
from sglang_bridge.protocol import LIVENESS_ROUTE, Liveness


def _add_route(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> None:
    original(manager, *args, **kwargs)

    def liveness() -> Liveness:
        return Liveness(stopped=stopped_process(os.getpid()), is_paused=manager.is_pause)

    # An offline engine has no server.
    if server := sys.modules.get("sglang.srt.entrypoints.http_server"):
        server.app.add_api_route(f"/{LIVENESS_ROUTE}", liveness)


HOOKS: dict[str, Hook] = {"managers.tokenizer_manager.TokenizerManager.__init__": _add_route}
