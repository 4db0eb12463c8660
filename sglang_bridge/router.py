"""Finds the engines behind sglang-router, which drops grammars and has no control routes."""

import asyncio
from collections.abc import Sequence

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError

_DEADLINE_S = 5.0


async def _workers(url: str) -> list[str]:
    try:
        workers = list((await EngineClient(url, deadline_s=_DEADLINE_S).get("workers"))["workers"])
    except (EngineError, LookupError, TypeError):
        return [url]  # an engine, whose caller deals with it if it is down
    if any(worker.get("worker_type") in ("prefill", "decode") for worker in workers):
        raise EngineError(f"{url} routes prefill and decode apart. Use engines that do both.")
    if not workers:
        raise EngineError(f"{url} is a router without workers. Register an engine with it.")
    return [worker["url"].partition("@")[0] for worker in workers]  # a DP rank follows the @


async def engines_behind(urls: Sequence[str]) -> list[str]:
    """Each engine once, with each router replaced by its workers."""
    found = await asyncio.gather(*map(_workers, urls))
    return list({url.rstrip("/"): url for workers in found for url in workers}.values())
