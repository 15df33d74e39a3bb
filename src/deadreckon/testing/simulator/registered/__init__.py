"""The scenario with registered programs: waits, calls side by side, and trees of children."""
