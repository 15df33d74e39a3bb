"""Checkpoints and restores workspaces. It runs beside an executor, on the same disk."""
