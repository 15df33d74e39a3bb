"""Whether a task may take another turn."""

from deadreckon.projections.task import Task
from deadreckon.schemas.wording import counted

_CUT_SHORT_TURNS = 3


def flag_to_raise(task: Task) -> str:
    """What `resume` needs in order to get past the limit that is reached, if any."""
    setup = task.setup
    if setup.max_turns is not None and task.turns >= setup.max_turns:
        return " --max-turns N"
    used_up = setup.max_tokens is not None and task.input_tokens + task.output_tokens >= setup.max_tokens
    return " --max-tokens N" if used_up else ""


def limit_reached(task: Task) -> str | None:
    setup, tokens = task.setup, task.input_tokens + task.output_tokens
    go_on = f"To go on: deadreckon resume {task.id}{flag_to_raise(task)}"
    if setup.max_turns is not None and task.turns >= setup.max_turns:
        return f"the limit of {counted(setup.max_turns, 'turn')} is reached. {go_on}"
    if setup.max_tokens is not None and tokens >= setup.max_tokens:
        return f"{tokens} tokens are used, and the limit is {setup.max_tokens}. {go_on}"
    if task.cut_short_turns >= _CUT_SHORT_TURNS:
        return f"the model's last {_CUT_SHORT_TURNS} replies were cut off. Raise its output limit in [model_options]."
    return None
