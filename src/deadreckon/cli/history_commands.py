"""Commands that take a task back to an earlier point."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from deadreckon import client
from deadreckon.cli import options
from deadreckon.cli.command import Control, cli, with_client
from deadreckon.cli.terminal import inform, print_text, reserve_stdout

if TYPE_CHECKING:
    from deadreckon.client.history import OutsideAction

_Went = tuple[str, "list[OutsideAction]"]
"""A headline, and what stands outside since."""


def _go_back(
    step: Callable[[Control], Awaitable[_Went]], task_id: str, actor: str | None, then_resume: bool, as_json: bool
) -> int:
    from deadreckon.cli import foreground

    async def go(control: Control) -> int:
        headline, standing = await step(control)
        lines = [f"{task_id}: {headline}"]
        lines.append(
            "These outside actions are not taken back:" if standing else "No outside action since then is on record."
        )
        for action in standing:
            lines += [f"  {' '.join(action.text.split())}", *([f"    {action.undo}"] if action.undo else [])]
        (inform if as_json or then_resume else print_text)("\n".join(lines))
        return 0 if then_resume else await foreground.bring_files_back(control, task_id, standing, as_json)

    reserve_stdout()
    exit_status = with_client(go, actor=actor)
    return foreground.resume(task_id, as_json) if then_resume else exit_status


@cli.command()
@options.task_id
@click.option(
    "--to", "at", required=True, type=options.position, metavar="N", help="The position, as `events` shows it."
)
@options.of_a_noted_decision
def rewind(task_id: str, at: int, note: str, **how: Any) -> int:
    """Take a task's memory and files back to an earlier event. What it did outside stands.

    The files that this replaces are saved first. The task then waits for `resume` or `send`.

    Example:
      deadreckon rewind fix-1 --to 12
    """

    async def step(control: Control) -> _Went:
        return f"rewound to event {at}", await client.history.rewind(control, task_id, at, note)

    return _go_back(step, task_id, **how)


@cli.command()
@options.task_id
@click.option(
    "--at", type=options.position, metavar="N", help="The position, as `events` shows it.  [default: the last]"
)
@click.option("--id", "new_id", required=True, metavar="NEW", help="The fork's id.")
@click.option("--workspace", metavar="DIR", help="Put its files in this new or empty folder, and work there.")
@click.option("--model", metavar="MODEL", help="Give it this model, of any provider.  [default: the parent's]")
@options.of_a_noted_decision
def fork(
    task_id: str, at: int | None, new_id: str, workspace: str | None, model: str | None, note: str, **how: Any
) -> int:
    """Start a new task from another's memory and files at an event, with its ledger as it is now.

    The fork then waits for `resume` or `send`.

    Example:
      deadreckon fork fix-1 --at 12 --id fix-2
    """

    async def step(control: Control) -> _Went:
        position, standing = await client.history.fork(control, task_id, new_id, at, workspace, model, note)
        return f"forked from {task_id} at event {position}", standing

    return _go_back(step, new_id, **how)
