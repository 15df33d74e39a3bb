"""This machine: the home folder, its locks, processes, and the embedded NATS server."""
