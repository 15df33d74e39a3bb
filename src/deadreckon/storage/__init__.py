"""The object store, and a task's encrypted repository in it."""
