"""What each release wrote and promised, and the scripts that record it. See tests/README.md."""
