"""The event stream: the one guarded append, and what notices lost events."""
