"""What happens next. Each function reads a task's state and the time, and changes nothing."""
