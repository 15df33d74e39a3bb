"""NATS: connections, requests, and who is about."""
