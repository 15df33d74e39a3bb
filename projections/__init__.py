"""Pure folds and decisions over a task's events, and the DuckDB tables. No I/O, clock or randomness."""
