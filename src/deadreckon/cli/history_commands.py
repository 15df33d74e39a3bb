"""Commands that take a task back to an earlier point."""

from typing import Any

import click

from deadreckon.cli import options

_position = click.IntRange(1, 2**53 - 1)


@click.command()
@options.task_id
@click.option("--to", "at", required=True, type=_position, metavar="N", help="The position, as `events` shows it.")
@options.why
@options.actor
@options.then_resume
@options.as_json
def rewind(**fields: Any) -> int:
    """Take a task's memory and files back to an earlier event. What it did outside stands.

    The files that this replaces are saved first. The task then waits for `resume` or `send`.

    \b
    Example:
      deadreckon rewind fix-1 --to 12
    """
    from deadreckon.cli import going_back

    return going_back.rewind(**fields)


@click.command()
@options.task_id
@click.option("--at", type=_position, metavar="N", help="The position, as `events` shows it.  [default: the last]")
@click.option("--id", "new_id", required=True, metavar="NEW", help="The fork's id.")
@click.option("--workspace", metavar="DIR", help="Put its files in this new or empty folder, and work there.")
@click.option("--model", metavar="MODEL", help="Give it this model, of any provider.  [default: the parent's]")
@options.why
@options.actor
@options.then_resume
@options.as_json
def fork(**fields: Any) -> int:
    """Start a new task from another's memory and files at an event, with its ledger as it is now.

    The fork then waits for `resume` or `send`.

    \b
    Example:
      deadreckon fork fix-1 --at 12 --id fix-2
    """
    from deadreckon.cli import going_back

    return going_back.fork(**fields)


COMMANDS = (rewind, fork)
