"""A first `[mcp]` table for a server, from its list of tools."""

import deadreckon.mcp  # noqa: F401  # says what to install if the SDK is missing
