"""Event loops, task groups, waits and backoff."""
