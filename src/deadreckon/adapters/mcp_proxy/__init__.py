"""`deadreckon mcp`: a ledger between any MCP agent and its servers."""

import deadreckon.mcp  # noqa: F401  # says what to install if the SDK is missing
