"""Settings, the files that hold them, and the task's setup that they make."""
