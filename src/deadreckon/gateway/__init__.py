"""Accounts for what commands do outside: the connection watch, and the gateway for HTTP."""
