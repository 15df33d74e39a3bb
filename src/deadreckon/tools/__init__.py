"""Tools: `@tool`, tools known only as JSON, and their arguments."""
