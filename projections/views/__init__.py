"""A task as people and SQL see it."""
