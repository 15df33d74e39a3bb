"""`client.task(...)`: a task whose loop is the user's program."""
