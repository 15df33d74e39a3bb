"""One program for each engine. It does the job in its environment, and prints a line when that is complete."""
