"""This machine: the home folder, its locks, processes, and the embedded NATS server."""

WORK_THREAD = "deadreckon-work"
"""The name of the threads that do our blocking work."""
