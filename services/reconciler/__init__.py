"""Ends dead leases, decides what each unknown operation needs, and keeps the timers."""
