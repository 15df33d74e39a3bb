"""Whether a task may take another turn."""

from deadreckon.projections.state.task import Task
from deadreckon.schemas.wording import counted, dollars

_UNUSABLE_REPLIES = 3
_UNPRICED = (
    "the last reply came with no cost, or its server reported no tokens, so the limit of cost cannot be kept",
    " --max-cost inf",
)


def _limit(task: Task) -> tuple[str, str] | None:
    """The limit that is reached, and the flag that raises it."""
    if not is_limited(task):
        return None
    setup, spent = task.setup, task.memory.spent + task.family.spent
    if setup.max_turns is not None and task.memory.turns + task.family.turns >= setup.max_turns:
        return f"the limit of {counted(setup.max_turns, 'turn')} is reached", " --max-turns N"
    if setup.max_tokens is not None and (tokens := spent.input_tokens + spent.output_tokens) >= setup.max_tokens:
        return f"{tokens} tokens are used, and the limit is {setup.max_tokens}", " --max-tokens N"
    if setup.max_cost is not None and spent.cost is not None and spent.cost >= setup.max_cost:
        return f"{dollars(spent.cost)} is spent, and the limit is {dollars(setup.max_cost)}", " --max-cost USD"
    return _UNPRICED if setup.max_cost is not None and task.memory.asking.unpriced else None


def is_limited(task: Task) -> bool:
    return (task.setup.max_turns, task.setup.max_tokens, task.setup.max_cost) != (None, None, None)


def flag_to_raise(task: Task) -> str:
    """What `resume` needs in order to get past the limit that is reached, if any."""
    return limit[1] if (limit := _limit(task)) else ""


def limit_of_tree(above: Task, task: Task) -> str | None:
    """Why an ancestor's limit allows this task no further turn."""
    if (limit := _limit(above)) is None and above.setup.max_cost is not None and task.memory.asking.unpriced:
        limit = _UNPRICED
    if limit is None:
        return None
    return f"in {above.id} and its children, {limit[0]}. To go on: {_remedy(above, limit[1])}; then resume {task.id}"


def _remedy(task: Task, flag: str) -> str:
    if task.setup.run_by_user:
        return f"raise the setting {flag.split()[0].strip('-').replace('-', '_')}, and run its program again"
    return f"deadreckon resume {task.id}{flag}"


def limit_reached(task: Task) -> str | None:
    if (limit := _limit(task)) is not None:
        return f"{limit[0]}. To go on: {_remedy(task, limit[1])}"
    if task.memory.asking.cut_short_turns >= _UNUSABLE_REPLIES:
        return f"the model's last {_UNUSABLE_REPLIES} replies were cut off. Raise its output limit in [model_options]."
    return None


def gave_up(task: Task) -> str | None:
    """Why the model is not asked again after a reply that could not be used."""
    if not (discarded := task.memory.asking.discarded):
        return None
    if discarded[-1].cause == "refused":
        return (
            f"{discarded[-1].reason}. Explain with: deadreckon send {task.id} TEXT --resume, or try another model: "
            f"deadreckon resume {task.id} --model MODEL. If a filter objects to words that it was sent, they go only "
            f"by: deadreckon rewind {task.id} --to N, or for the prompt by a new task"
        )
    if len(discarded) >= _UNUSABLE_REPLIES:
        return f"the model's last {_UNUSABLE_REPLIES} replies could not be used: {discarded[-1].reason}"
    return None
