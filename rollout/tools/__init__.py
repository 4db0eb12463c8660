"""Tools from functions, MCP servers and definitions."""
