"""Whether a task may take another turn."""

from deadreckon.projections.task import Task

_CUT_SHORT_TURNS = 3


def limit_reached(task: Task) -> str | None:
    setup, tokens = task.setup, task.input_tokens + task.output_tokens
    go_on = f"To go on: deadreckon resume {task.id}"
    if setup.max_turns is not None and task.turns >= setup.max_turns:
        return f"the limit of {setup.max_turns} turns is reached. {go_on} --max-turns N"
    if setup.max_tokens is not None and tokens >= setup.max_tokens:
        return f"{tokens} tokens are used, and the limit is {setup.max_tokens}. {go_on} --max-tokens N"
    if task.cut_short_turns >= _CUT_SHORT_TURNS:
        return f"the model's last {_CUT_SHORT_TURNS} replies were cut off. Raise its output limit in [model_options]."
    return None
