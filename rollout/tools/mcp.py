"""Offers the tools of an MCP server, which runs as a child process and speaks over stdio."""

import asyncio
import atexit
import json
import logging
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from rollout.errors import TaskError
from rollout.tools.definitions import checked_tool
from sglang_bridge.secrets import masked

_log = logging.getLogger(__name__)
_START_DEADLINE_S = 120.0
_MOST_TIMEOUTS = 3
TIMEOUT_S = ContextVar("TIMEOUT_S", default=30.0)
"""How long the current tool call may take. It reaches an MCP tool that another tool calls, too."""


@dataclass(frozen=True)
class _Command:
    words: tuple[str, ...] = field(repr=False)
    variables: tuple[tuple[str, str], ...] = field(repr=False)

    @property
    def given(self) -> dict[str, str]:
        """The server's own variables and flags, whose secrets it may repeat."""
        flags = {flag: value for flag, value in pairwise(self.words) if flag.startswith("-")}
        assigned = dict(word.partition("=")[::2] for word in self.words if "=" in word)
        return flags | assigned | dict(self.variables)


@asynccontextmanager
async def _session(command: _Command) -> AsyncIterator[Any]:
    from mcp import ClientSession, StdioServerParameters
    from mcp.client.stdio import stdio_client

    environment = os.environ | dict(command.variables)
    program, *arguments = (
        re.sub(r"\$\{(\w+)\}", lambda name: environment.get(name[1], name[0]), word)
        for word in command.words
    )
    server = StdioServerParameters(command=program, args=arguments, env=environment)
    assert sys.__stderr__  # a notebook's replacement has no file descriptor
    async with stdio_client(server, sys.__stderr__) as streams, ClientSession(*streams) as session:
        async with asyncio.timeout(_START_DEADLINE_S):
            await session.initialize()
        yield session


class _Connection:
    """A running server. Its session has a thread of its own, since each rollout has a new loop."""

    def __init__(self, command: _Command) -> None:
        from anyio.from_thread import start_blocking_portal

        with ExitStack() as running:
            self.portal = running.enter_context(start_blocking_portal())
            self.session = running.enter_context(
                self.portal.wrap_async_context_manager(_session(command))
            )
            self._running = running.pop_all()
        atexit.register(self.close)
        self._probe: tuple[Future[Any], float] | None = None  # with its deadline
        self._timeouts, self._last_timeout = 0, 0.0

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        sent = time.monotonic()
        try:
            call = self.portal.start_task_soon(self.session.call_tool, name, arguments)
            result = await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            self._doubt(sent)
            raise
        self._probe, self._timeouts = None, 0
        return result

    def probe(self) -> Future[Any]:
        """Asks for the tools, since not every server knows a ping."""
        return self.portal.start_task_soon(self.session.list_tools)

    def _doubt(self, sent: float) -> None:
        """Notes that a call got no answer, and asks the server for a sign of life."""
        now, timeout_s = time.monotonic(), TIMEOUT_S.get()
        # Calls that were slow together count once, and one that was merely dropped does not count.
        if sent > self._last_timeout and now - sent > timeout_s / 2:
            self._timeouts, self._last_timeout = self._timeouts + 1, now
        if self._probe is None or self._probe[0].done():
            with suppress(RuntimeError):  # it has been replaced already
                self._probe = self.probe(), max(now, sent + timeout_s) + timeout_s / 2

    async def hang(self) -> str | None:
        """Returns why the server seems to hang, if it does. It waits while that is in doubt."""
        while (probe := self._probe) and not probe[0].done():
            if time.monotonic() > probe[1]:
                return "answered nothing after a call that hung"
            await asyncio.sleep(0.02)
        if self._timeouts >= _MOST_TIMEOUTS:
            return f"let {self._timeouts} calls in a row time out"
        return None

    def close(self) -> None:
        with suppress(Exception):  # a server that has died is closed already
            self._running.close()


_connections: dict[_Command, _Connection] = {}
_connecting = threading.Lock()


def _connected(command: _Command, broken: _Connection | None = None, why: str = "") -> _Connection:
    """Returns this process's connection, or a new one if it has none or that is `broken`."""
    with _connecting:
        if broken and _connections.get(command) is broken:
            _log.warning(
                "The MCP server with the %s. Another takes its place, without its state.", why
            )
            _connections.pop(command).close()
        if command not in _connections:
            _connections[command] = _Connection(command)
        return _connections[command]


def _wire(message: Any) -> dict[str, Any]:
    """Returns a message under the protocol's names, which versions of the library share."""
    fields: dict[str, Any] = message.model_dump(mode="json", by_alias=True, exclude_none=True)
    return fields


def _as_text(part: dict[str, Any]) -> str:
    """Returns a result part's text, or else its type and any URI in brackets."""
    fields = part.get("resource", part)
    label = " ".join(filter(None, [part["type"], fields.get("uri")]))
    return str(fields.get("text", f"[{label}]"))


@dataclass(frozen=True, eq=False)
class McpTool:
    """One tool of a server. It can be pickled, and each process then starts its own server."""

    command: _Command
    definition: Mapping[str, Any]
    name_on_server: str

    async def _replace(self, connection: _Connection, fault: str) -> _Connection:
        why = f"tool {self.name_on_server} {fault}"
        return await asyncio.to_thread(_connected, self.command, connection, why)

    async def __call__(self, /, **arguments: Any) -> Any:
        connection = await asyncio.to_thread(_connected, self.command)
        if fault := await connection.hang():
            connection = await self._replace(connection, fault)
        try:
            result = _wire(await connection.call(self.name_on_server, arguments))
        except Exception:
            try:
                await asyncio.wrap_future(connection.probe())
            except Exception:
                await self._replace(connection, "has died")
            raise
        text = "\n".join(map(_as_text, result["content"]))
        value = text if text.strip() else result.get("structuredContent", text)
        if not result.get("isError"):
            return value
        reason = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        raise RuntimeError(reason.strip() or "the tool failed, and gave no reason")


async def _listed(session: Any) -> list[dict[str, Any]]:
    """Returns a server's tools. Some servers end their pages with an empty or repeated cursor."""
    from mcp.types import PaginatedRequestParams

    tools: dict[str, dict[str, Any]] = {}
    cursor, seen = None, {""}
    async with asyncio.timeout(_START_DEADLINE_S):
        while cursor not in seen:
            seen.add(cursor or "")
            page = _wire(await session.list_tools(params=PaginatedRequestParams(cursor=cursor)))
            tools |= {tool["name"]: tool for tool in page["tools"]}
            cursor = page.get("nextCursor", "")
    return list(tools.values())


def _offered(server: _Command, tool: dict[str, Any]) -> McpTool:
    """Returns a listed tool, under a name that every call format can spell."""
    definition = {"name": re.sub(r"[^\w.-]", "_", tool["name"])}
    definition |= {key: tool[key] for key in ("description", "inputSchema") if key in tool}
    return McpTool(server, checked_tool(definition), tool["name"])


def mcp_tools(command: str | Sequence[str], env: Mapping[str, str] | None = None) -> list[McpTool]:
    """Starts an MCP server, and returns its tools in its order, to be given as `tools`.

    The server is shared by all episodes of a process, and ends with that process.

    Args:
        command: The server's command line, as text or as words. No shell runs it, but `${NAME}`
            stands for an environment variable.
        env: Environment variables to add for the server.

    Raises:
        TaskError: The `mcp` package is missing, or the server does not start or list its tools.
    """
    try:
        words = tuple(shlex.split(command) if isinstance(command, str) else map(str, command))
        server = _Command(words, tuple((env or {}).items()))
        connection = _connected(server)
        listed = connection.portal.call(_listed, connection.session)
    except ImportError:
        raise TaskError("MCP tools need the `mcp` package. Install `specroll[mcp]`.") from None
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        # Only its program is named, since its arguments may hold a key.
        given = command.split() if isinstance(command, str) else command
        program = str(given[0]) if given else ""
        failure = f"{program.partition('=')[0]!r} did not list its tools ({error!r})"
        raise TaskError(
            f"The MCP server {masked(failure, variables=env)}. Check the command, and its output "
            "above."
        ) from None
    return [_offered(server, tool) for tool in listed]
