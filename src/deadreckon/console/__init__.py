"""The web console: a JSON API, and the page in static/ that shows it."""
