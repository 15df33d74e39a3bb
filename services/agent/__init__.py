"""Rebuilds memory, asks the model, and records its reply with the operations that it intends."""
