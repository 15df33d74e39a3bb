"""Sends the log to an OpenTelemetry collector, as spans."""
