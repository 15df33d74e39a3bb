"""Holds the lease, claims, runs tools, and commits result and snapshot together."""
