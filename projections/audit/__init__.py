"""Checks of a task's record, for an auditor."""
