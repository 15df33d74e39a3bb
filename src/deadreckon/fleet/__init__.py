"""Setting up, watching and backing up a deployment."""
