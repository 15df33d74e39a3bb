"""What services share: the bus, the log, the clock, and requests between them."""
