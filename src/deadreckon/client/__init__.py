"""Every use case, once. The CLI, the console and Python programs all call it."""
