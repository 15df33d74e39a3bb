"""How each event changes a task. `evolve` is the way in."""
