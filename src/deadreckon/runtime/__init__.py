"""What a process needs in order to host services."""
