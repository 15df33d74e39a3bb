"""Projects the stream into tables, and answers SQL over them with DuckDB."""
