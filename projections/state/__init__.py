"""What a task is, and how each event changes it."""
