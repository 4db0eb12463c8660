"""Offers the tools of an MCP server, which runs as a child process and speaks over stdio."""

import asyncio
import atexit
import json
import os
import re
import shlex
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from rollout.errors import TaskError
from rollout.prompts import checked_tool

_START_DEADLINE_S = 120.0


@dataclass(frozen=True)
class _Command:
    words: tuple[str, ...]
    variables: tuple[tuple[str, str], ...] = field(repr=False)


@asynccontextmanager
async def _session(command: _Command) -> AsyncIterator[Any]:
    from mcp import ClientSession, StdioServerParameters
    from mcp.client.stdio import stdio_client

    program, *arguments = command.words
    environment = os.environ | dict(command.variables)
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

    def close(self) -> None:
        with suppress(Exception):  # a server that has died is closed already
            self._running.close()


_connections: dict[_Command, _Connection] = {}
_connecting = threading.Lock()


def _connected(command: _Command, broken: _Connection | None = None) -> _Connection:
    """Returns this process's connection, or a new one if it has none or that is `broken`."""
    with _connecting:
        if broken and _connections.get(command) is broken:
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

    async def __call__(self, /, **arguments: Any) -> Any:
        connection = await asyncio.to_thread(_connected, self.command)
        session, name = connection.session, self.name_on_server
        try:
            call = connection.portal.start_task_soon(session.call_tool, name, arguments)
            result = _wire(await asyncio.wrap_future(call))
        except Exception:
            try:
                await asyncio.wrap_future(connection.portal.start_task_soon(session.list_tools))
            except Exception:  # the server is gone, and the next call needs a new one
                await asyncio.to_thread(_connected, self.command, connection)
            raise
        text = "\n".join(map(_as_text, result["content"]))
        value = text or result.get("structuredContent", "")
        if result.get("isError"):
            raise RuntimeError(value if isinstance(value, str) else json.dumps(value))
        return value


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
    """Starts an MCP server, and returns its tools, to be given as `tools` like any function.

    The server is shared by all episodes of a process, and ends with that process.

    Args:
        command: The server's command line, as text or as words. No shell runs it.
        env: Environment variables to add for the server.

    Returns:
        The tools, in the server's order.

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
        program = "".join(
            command.split()[:1] if isinstance(command, str) else map(str, command[:1])
        )
        raise TaskError(
            f"The MCP server {program!r} did not list its tools ({error!r}). Check the command, "
            "and its output above."
        ) from None
    return [_offered(server, tool) for tool in listed]
