"""The HTTP server on loopback, which passes each request to the episode whose secret it has."""

import asyncio
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from rollout.endpoint.protocol import ApiError, ended
from sglang_bridge.secrets import masked

Handler = Callable[[web.BaseRequest, str], Awaitable[web.Response]]
"""Takes a request, and its path after the secret."""

_BACKLOG = 4096
_CLIENT_LOGGERS = ("httpx", "httpx2", "openai._base_client", "urllib3.connectionpool")
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)
"""For aiohttp, which would log the path of a malformed request."""


def _mask_record(record: logging.LogRecord) -> bool:
    """Clients log each request's URL, httpx at the level that slime turns on."""
    if "/sk-" in (text := logging.Formatter().format(record)):  # with any traceback
        record.msg, record.args, record.exc_info, record.exc_text = masked(text), None, None, None
    return True


class _Server:
    """One event loop's server, which lasts as long as it has episodes."""

    def __init__(self) -> None:
        self.episodes: dict[str, Handler] = {}
        self._http = web.Server(
            self._handle, handler_cancellation=True, access_log=None, logger=_SILENT
        )
        listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.port = listener.getsockname()[1]
        self._listening = asyncio.create_task(
            asyncio.get_running_loop().create_server(self._http, sock=listener, backlog=_BACKLOG)
        )
        for name in _CLIENT_LOGGERS:
            logging.getLogger(name).addFilter(_mask_record)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        secret, _, route = request.path.lstrip("/").partition("/")
        try:
            if secret not in self.episodes:
                raise ended()
            return await self.episodes[secret](request, route.replace("//", "/").strip("/"))
        except ApiError as error:
            return error.response()
        except Exception as error:  # whatever a request causes, it costs only that request
            return ApiError(f"The request failed with {error!r}.", "internal_error", 500).response()

    def close(self) -> None:
        self._listening.add_done_callback(
            lambda task: None if task.cancelled() else task.result().close()
        )
        for connection in self._http.connections:
            connection.force_close()


_servers: dict[asyncio.AbstractEventLoop, _Server] = {}


@asynccontextmanager
async def serving(handler: Handler) -> AsyncIterator[tuple[str, str]]:
    """Yields a base URL that leads to `handler` until the block ends, and the secret in it."""
    loop = asyncio.get_running_loop()
    server = _servers[loop] = _servers.get(loop) or _Server()
    secret = f"sk-{secrets.token_hex(16)}"  # a form that `masked` hides in any text
    server.episodes[secret] = handler
    try:
        yield f"http://127.0.0.1:{server.port}/{secret}/v1", secret
    finally:
        del server.episodes[secret]
        if not server.episodes:
            _servers.pop(loop).close()
