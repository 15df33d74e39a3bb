"""Commands that change no task."""

from pathlib import Path

import click

from deadreckon.cli import options


@click.command("list")
@options.as_json
def list_tasks(as_json: bool) -> None:
    """List the tasks, newest first.

    \b
    Example:
      deadreckon list --json
    """
    from deadreckon.cli import reading, session

    session.with_client(reading.list_tasks, as_json)


@click.command()
@options.task_id
@options.as_json
def show(task_id: str, as_json: bool) -> None:
    """Show a task: its status, its ledger, and what it waits for.

    \b
    Example:
      deadreckon show fix-1
    """
    from deadreckon.cli import reading, session

    session.with_client(reading.show, task_id, as_json)


@click.command()
@options.task_id
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events until the task ends.")
@click.option("--json", "as_json", is_flag=True, help="Print each event as it is stored, one a line.")
def events(task_id: str, follow: bool, as_json: bool) -> None:
    """Print a task's events.

    \b
    Example:
      deadreckon events fix-1 --follow
    """
    from deadreckon.cli import reading, session

    session.with_client(reading.events, task_id, follow, as_json)


@click.command()
@options.task_id
@click.option("--at", type=click.IntRange(min=1), metavar="N", help="A position, as `events` shows.  [default: last]")
@options.as_json
def replay(task_id: str, at: int | None, as_json: bool) -> None:
    """Show a task as it stood at an event, with exactly what the model was sent. Calls no model and no tool.

    \b
    Examples:
      deadreckon replay fix-1 --at 12
      deadreckon replay fix-1 --at 12 --json | jq .request
    """
    from deadreckon.cli import replaying, session

    session.with_client(replaying.replay, task_id, at, as_json)


@click.command()
@options.as_json
def inbox(as_json: bool) -> None:
    """List what needs a person, with the evidence and the command to type.

    \b
    Example:
      deadreckon inbox
    """
    from deadreckon.cli import reading, session

    session.with_client(reading.inbox, as_json)


@click.command()
@options.task_id
@options.op_id
@options.as_json
def result(task_id: str, op: str, as_json: bool) -> None:
    """Print an operation's whole result, byte for byte.

    \b
    Example:
      deadreckon result fix-1 op-3 > build.log
    """
    from deadreckon.cli import reading, session

    session.with_client(reading.result, task_id, op, as_json)


@click.command()
@click.option("--write", "folder", type=click.Path(file_okay=False, path_type=Path), help="Write one file for each.")
@options.as_json
def schema(folder: Path | None, as_json: bool) -> None:
    """Print the JSON Schema of events, commands and notices.

    \b
    Example:
      deadreckon schema --write schemas/json
    """
    import json

    from deadreckon.cli.terminal import print_json
    from deadreckon.schemas.json_schema import documents

    if folder is None:
        return print_json(documents())
    folder.mkdir(parents=True, exist_ok=True)
    for name, document in documents().items():
        (folder / name).write_text(json.dumps(document, indent=1) + "\n")
    return print_json(sorted(documents())) if as_json else None


COMMANDS = (list_tasks, show, events, replay, inbox, result, schema)
