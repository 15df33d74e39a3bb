"""The parts of compare.py and growth.py."""
