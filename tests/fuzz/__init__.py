"""Fuzz targets. Each module has `seeds()`, `mutate(data, random)`, and `check(data)`, which raises on a finding."""
