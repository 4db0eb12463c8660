"""Tools from functions, MCP servers and definitions."""

from rollout.tools.definitions import checked_tool, object_if_text
from rollout.tools.mcp import mcp_tools
from rollout.tools.tool import Tool, ToolCall, json_tool, make_tools, tools_for_prompt

__all__ = [
    "Tool",
    "ToolCall",
    "checked_tool",
    "json_tool",
    "make_tools",
    "mcp_tools",
    "object_if_text",
    "tools_for_prompt",
]
