"""MCP servers as tools, on the official SDK. Import it only once a server is configured: the SDK is an extra."""

from importlib.util import find_spec

from deadreckon.errors import UsageError

if find_spec("mcp") is None:
    raise UsageError("MCP servers need the MCP SDK. Install it: pip install 'deadreckon[mcp]'")
