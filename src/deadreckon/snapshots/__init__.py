"""The snapshot format, and the engine that writes and restores it. See docs/snapshot-format.md."""
