"""A small MCP server that speaks the protocol by itself, over stdio, with a page for each tool."""

import json
import os
import sys
import time

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
PAIR = {
    "properties": {"a": DIGIT, "b": DIGIT},
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOLS = [
    {"name": "add", "description": "Adds two digits.", "inputSchema": {"type": "object"} | PAIR},
    {"name": "misbehave", "inputSchema": {"type": "object"}},
]


ODD_RESULTS = {
    "files/link": {"content": [{"type": "resource_link", "name": "a", "uri": "file:///a.txt"}]},
    "fail": {
        "content": [{"type": "text", "text": ""}],
        "structuredContent": {"code": 7},
        "isError": True,
    },
}


def odd_page(cursor):
    """The one page of a server that goes on naming a cursor, as `LAST_CURSOR` says."""
    last = os.environ["LAST_CURSOR"]
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ODD_RESULTS]
    return {"tools": tools, "nextCursor": str(int(cursor or 0) + 1) if last == "new" else last}


def call(name, arguments):
    if name in ODD_RESULTS:
        return ODD_RESULTS[name]
    if arguments.get("how") == "die":
        os._exit(1)
    if arguments.get("how") == "echo":
        return {"content": [{"type": "text", "text": " ".join(sys.argv[1:])}]}
    time.sleep(arguments.get("seconds", 0))
    text = str(arguments["a"] + arguments["b"]) if name == "add" else f"no, says {os.getpid()}"
    return {"content": [{"type": "text", "text": text}], "isError": name != "add"}


def answer(method, given):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
        return {"protocolVersion": given["protocolVersion"], **about}
    if method == "tools/list" and "LAST_CURSOR" in os.environ:
        return odd_page(given.get("cursor"))
    if method == "tools/list":
        return (
            {"tools": TOOLS[1:]} if given.get("cursor") else {"tools": TOOLS[:1], "nextCursor": "1"}
        )
    return call(given["name"], given.get("arguments") or {}) if method == "tools/call" else {}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request and '"how": "ignore"' not in json.dumps(request):
            result = answer(request["method"], request.get("params") or {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
