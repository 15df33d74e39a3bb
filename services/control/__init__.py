"""Turns commands into events, and issues each task's key."""
