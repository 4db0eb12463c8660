"""Refuses running engines that would not sample as asked, where no monitor watches."""

import asyncio
from collections.abc import Sequence

from sglang_bridge.client import EngineClient
from sglang_bridge.engine_status import engine_status, server_info
from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import REPRODUCIBLE_VARIABLE
from sglang_bridge.router import engines_behind

_DEADLINE_S = 5.0


async def _problem(engine: EngineClient) -> str | None:
    try:
        status = await engine_status(engine.with_timeout(_DEADLINE_S), check_grammars=False)
    except EngineError:  # a rollout goes on without an engine that does not answer
        return None
    if not status.info.speculative_algorithm:
        return None
    if status.info.accept_threshold < 1:
        return (
            f"{engine.url} accepts drafts from a probability of {status.info.accept_threshold:g}. "
            "Set its --speculative-accept-threshold-single and -acc to 1"
        )
    if status.handshake and status.handshake.simulates_acceptance:
        return f"{engine.url} simulates acceptance. Restart it without SGLANG_SIMULATE_ACC_LEN"
    return None


async def require_reproducible_engines(urls: Sequence[str], admin_key: str | None) -> None:
    """Raises `EngineError` if an engine at or behind `urls` would not repeat a seed's tokens."""
    engines = (EngineClient(url, admin_key) for url in await engines_behind(urls))
    for info in await asyncio.gather(*map(server_info, engines)):
        if not info.specroll_reproducible:
            raise EngineError(
                f"engine.reproducible is on, but {info.url} does not sample from seeds. Start it "
                f"with `specroll serve --reproducible`, or with {REPRODUCIBLE_VARIABLE}=1."
            )


async def require_exact_engines(urls: Sequence[str], admin_key: str | None) -> None:
    """Raises `EngineError` if an engine at or behind `urls` does not sample from its policy."""
    engines = (EngineClient(url, admin_key) for url in await engines_behind(urls))
    for problem in await asyncio.gather(*map(_problem, engines)):
        if problem:
            raise EngineError(f"{problem}, or its samples are not the policy's.")
