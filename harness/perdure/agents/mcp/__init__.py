"""The tools of MCP servers. The `mcp` package is imported when they are first checked or listed."""

from .toolset import MCPTools

__all__ = ["MCPTools"]
