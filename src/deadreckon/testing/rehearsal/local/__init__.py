"""The plan that runs with nothing to set up, and that `rehearse --init` copies."""
