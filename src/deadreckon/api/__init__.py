"""What `deadreckon.connect()` gives a Python program."""
