"""Lists, adds and removes the engines behind an sglang-router, or behind miles' own router.

specroll calls engines directly, because the router drops grammars and has no control routes.
"""

import asyncio
from collections.abc import Sequence

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError, NoAnswerError

DISAGGREGATED_TYPES = frozenset({"prefill", "decode"})
_DEADLINE_S = 5.0
_APPLY_DEADLINE_S, _POLL_S = 60.0, 0.1


async def _listed(url: str) -> list[dict[str, str]]:
    router = EngineClient(url, deadline_s=_DEADLINE_S)
    try:
        return list((await router.get("workers"))["workers"])
    except NoAnswerError:
        raise
    except EngineError:  # miles' router passes that request on to an engine, which may be dead
        return [{"url": worker} for worker in (await router.get("list_workers"))["urls"]]


async def worker_types(url: str) -> dict[str, str]:
    """Returns each engine behind a router, by URL, with its type: regular, prefill or decode.

    A `url` that is no router's is returned as one regular engine.
    """
    try:
        workers = await _listed(url)
    except (EngineError, LookupError, TypeError):
        return {url: "regular"}  # the caller handles an engine that is down
    if not workers:
        raise EngineError(f"{url} is a router without workers. Register an engine with it.")
    # A DP rank follows the @.
    return {w["url"].partition("@")[0]: w.get("worker_type", "regular") for w in workers}


async def _workers(url: str) -> list[str]:
    types = await worker_types(url)
    if DISAGGREGATED_TYPES.intersection(types.values()):
        raise EngineError(f"{url} routes prefill and decode apart. Use engines that do both.")
    return list(types)


async def engines_behind(urls: Sequence[str]) -> list[str]:
    """Returns the distinct engine URLs in `urls`, with each router replaced by its workers."""
    found = await asyncio.gather(*map(_workers, urls))
    return list({url.rstrip("/"): url for workers in found for url in workers}.values())


async def can_remove_workers(url: str) -> bool:
    """Returns whether a router has the routes for that, which miles' own has not."""
    try:
        await EngineClient(url, deadline_s=_DEADLINE_S).get("workers")
    except NoAnswerError:
        raise
    except EngineError:
        return False
    return True


async def _worker_ids(router: EngineClient) -> dict[str, str]:
    return {worker["url"]: worker["id"] for worker in (await router.get("workers"))["workers"]}


async def _wait_until_applied(router: EngineClient, url: str, *, listed: bool) -> None:
    """Polls until the router lists `url`, or no longer does. It applies changes asynchronously."""
    for _ in range(int(_APPLY_DEADLINE_S / _POLL_S)):
        if (url in await _worker_ids(router)) == listed:
            return
        await asyncio.sleep(_POLL_S)
    raise EngineError(f"{router.url} did not {'add' if listed else 'remove'} {url}. See its log.")


async def add_worker(router_url: str, url: str) -> None:
    """Registers the engine at `url` with the router if needed, and waits until it is listed."""
    router = EngineClient(router_url, deadline_s=_DEADLINE_S)
    if url not in await _worker_ids(router):
        await router.post("workers", {"url": url, "worker_type": "regular"})
        await _wait_until_applied(router, url, listed=True)


async def remove_worker(router_url: str, url: str) -> None:
    """Removes the engine at `url` from the router if it is listed, and waits until it is gone."""
    router = EngineClient(router_url, deadline_s=_DEADLINE_S)
    if worker := (await _worker_ids(router)).get(url):
        await router.delete(f"workers/{worker}")
        await _wait_until_applied(router, url, listed=False)
