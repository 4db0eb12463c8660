"""Tools from functions, MCP servers and definitions, and their schemas."""
