"""`deadreckon wrap`: any command, or a ready-made agent, as a task."""
