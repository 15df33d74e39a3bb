"""Control's charge of the store: keys, credentials, clean-up and erasure."""
