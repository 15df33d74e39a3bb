"""What each release wrote and promised, and the scripts that record it. See docs/compatibility.md."""
