"""Runs tasks with the real commands, and notes what must be read back. freeze.py starts this.

Each expectation is stated from the inputs. Only positions, ids, keys and the digests of logs are read from the output.
"""
