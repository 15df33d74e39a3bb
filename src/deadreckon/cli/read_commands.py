"""Commands that change no task."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click

from deadreckon import client
from deadreckon.cli import options
from deadreckon.cli.command import Control, cli
from deadreckon.cli.terminal import inform, print_bytes, print_json, print_result, print_text, results, table
from deadreckon.schemas.wording import duration


@cli.command("list")
@click.option("--status", "statuses", multiple=True, metavar="STATUS", help="Only tasks that have it. Repeatable.")
@click.option("--since", metavar="AGE", help="Only those with an event in this time, such as 30m, 12h or 7d.")
@click.option("--search", default="", metavar="WORDS", help="Only those with each word in their id or prompt.")
async def list_tasks(control: Control, as_json: bool, **filters: Any) -> None:
    """List the tasks, newest first.

    Example:
      deadreckon list --status failed --since 12h --search "mail report"
    """
    tasks, now = await client.tasks.listing(control, **filters), control.context.machine.now()
    if as_json:
        print_json([task.overview() for task in tasks])
    elif tasks:
        rows: list[list[object]] = [
            [t.id, "erased" if t.erased else t.status, t.turns, f"{duration(now - t.updated)} ago", t.prompt]
            for t in tasks
        ]
        header = ["ID", "STATUS", "TURNS", "UPDATED", "PROMPT"]
        if any(t.parent for t in tasks):
            header.insert(4, "PARENT")
            for row, t in zip(rows, tasks, strict=True):
                row.insert(4, t.parent)
        print_text(table(header, rows, 64))
    elif any(filters.values()):
        inform("No task matches.")
    else:
        inform("There are no tasks yet. Start one with: deadreckon run PROMPT --model MODEL")


@cli.command()
@options.task_id
async def show(control: Control, task_id: str, as_json: bool) -> None:
    """Show a task: its status, its ledger, and what it waits for.

    Example:
      deadreckon show fix-1
    """
    from deadreckon.cli import views

    task = await control.task(task_id)
    shown = await control.summary(task)
    if as_json:
        print_json(shown)
        return
    print_text(views.details(shown))
    if task.setup.pool is None and task.leases.current is None and shown.status == "waiting" and task.readable:
        print_text(f"\nGo on with: deadreckon resume {task.id}")


@cli.command()
@options.task_id
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events until the task ends.")
@click.option("--json", "as_json", is_flag=True, help="Print each event as it is stored, one a line.")
async def events(control: Control, task_id: str, follow: bool, as_json: bool) -> None:
    """Print a task's events.

    Example:
      deadreckon events fix-1 --follow
    """
    from deadreckon.cli import views

    await client.tasks.events(control, task_id, partial(views.print_event, as_json=as_json), follow=follow)


@cli.command()
@options.task_id
@click.option("--at", type=options.position, metavar="N", help="A position, as `events` shows.  [default: last]")
async def replay(control: Control, task_id: str, at: int | None, as_json: bool) -> None:
    """Show a task as it stood at an event, with exactly what the model was sent. Calls no model and no tool.

    Examples:
      deadreckon replay fix-1 --at 12
      deadreckon replay fix-1 --at 12 --json | jq .request
    """
    from deadreckon.cli import replay_views

    replayed = await client.tasks.replay(control, task_id, at)
    print_json(replayed) if as_json else print_text(replay_views.as_text(replayed))
    if replayed.warning is not None:
        inform(f"Warning: {replayed.warning}")
    if (sent := replayed.sent) is not None and sent.exact is False:
        inform(
            f"Warning: this is not what the model was sent: its digest is {sent.digest}, and {sent.recorded_digest} "
            "was recorded. Replay it with the release of deadreckon that ran the task."
        )


@cli.command()
async def inbox(control: Control, as_json: bool) -> None:
    """List what needs a person, with the evidence and the command to type.

    Example:
      deadreckon inbox
    """
    from deadreckon.cli import views

    items = await client.tasks.inbox(control)
    print_result(items, "\n\n".join(map(views.inbox_item, items)) or "Nothing needs a person.", as_json)


@cli.command()
@options.task_id
@options.op_id
async def result(control: Control, task_id: str, op: str, as_json: bool) -> None:
    """Print an operation's whole result, byte for byte.

    Example:
      deadreckon result fix-1 op-3 > build.log
    """
    if as_json:
        return print_json(await client.tasks.result(control, task_id, op))
    data = await client.tasks.result_bytes(control, task_id, op)
    return print_text(data.decode(errors="backslashreplace")) if results().isatty() else print_bytes(data)


@cli.command()
@click.option("--write", "folder", type=click.Path(file_okay=False, path_type=Path), help="Write one file for each.")
def schema(folder: Path | None, as_json: bool) -> None:
    """Print the JSON Schema of events, commands and notices.

    Example:
      deadreckon schema --write schemas/json
    """
    from deadreckon.schemas.json_schema import documents

    if folder is None:
        return print_json(documents())
    folder.mkdir(parents=True, exist_ok=True)
    for name, document in documents().items():
        (folder / name).write_text(json.dumps(document, indent=1) + "\n")
    return print_json(sorted(documents())) if as_json else None
