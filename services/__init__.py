"""The six services. They speak over NATS only, and none imports another."""
