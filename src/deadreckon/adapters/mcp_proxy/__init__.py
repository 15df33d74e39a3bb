"""`deadreckon mcp`: a ledger between any MCP agent and its servers."""
