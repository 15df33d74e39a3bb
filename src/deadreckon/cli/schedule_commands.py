"""Commands about schedules."""

import click

from deadreckon import client
from deadreckon.cli import options, run_commands
from deadreckon.cli.command import Control, cli
from deadreckon.cli.terminal import inform, print_result, reserve_stdout, table


@cli.group()
def schedule() -> None:
    """Start tasks at set times."""


@schedule.command()
@click.argument("name")
@click.argument("cron")
@click.option("--tz", "zone", metavar="ZONE", help="Such as Europe/Berlin.  [default: this host's]")
@click.argument("words", metavar="-- run|start ARGS...", nargs=-1)
def add(name: str, cron: str, zone: str | None, words: tuple[str, ...], as_json: bool) -> None:
    """Have a pool do this `run` or `start` at each time of a cron line. It replaces your schedule of that name.

    Examples:
      deadreckon schedule add nightly "30 2 * * *" --tz Europe/Berlin -- start nightly --tools app.py
      deadreckon schedule add triage "0 9 * * MON-FRI" -- run "Triage the new issues" --model openai:gpt-6.2-sol
    """
    from deadreckon.projections.views.schedules import outlook

    if not words or words[0] not in ("run", "start"):
        raise click.UsageError('put the cron line in quotes, then -- and a run or a start: "0 2 * * *" -- start sync')
    flags = getattr(run_commands, words[0]).make_context(f"deadreckon {words[0]}", [*words[1:]]).params
    flags["args"], as_json = options.program_arguments(flags.get("args", "{}")), flags.pop("as_json") or as_json
    reserve_stdout()
    added = client.flags.add_schedule(name, cron, zone, inform, **flags)
    print_result(added, outlook(added), as_json)


@schedule.command("list")
async def list_schedules(control: Control, as_json: bool) -> None:
    """List the schedules, with each one's next time and last run.

    Example:
      deadreckon schedule list
    """
    from deadreckon.projections.views.schedules import COLUMNS, row, trouble

    found = await client.schedules.listing(control)
    blocks = table(COLUMNS, [*map(row, found)]), *(trouble(each) for each in found if each.problem)
    print_result(found, "\n\n".join(blocks) if found else "There are no schedules.", as_json)


@schedule.command()
@click.argument("name")
async def remove(control: Control, name: str, as_json: bool) -> None:
    """Remove a schedule. Its runs stay, and one that is under way goes on.

    Example:
      deadreckon schedule remove nightly
    """
    await client.schedules.remove(control, name)
    print_result({"name": name, "removed": True}, f"{name}: removed", as_json)
