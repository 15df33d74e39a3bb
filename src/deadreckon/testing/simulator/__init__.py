"""The log, the store and the clock in memory, for driving the real services from a test."""
