"""Tells people of what is in the inbox."""
