"""The snapshot format, and the engine that writes and restores it. See docs/reference/snapshot-format.md."""
