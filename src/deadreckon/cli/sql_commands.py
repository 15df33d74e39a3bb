"""Commands on the projection."""

import sys
from pathlib import Path

import click

from deadreckon import client
from deadreckon.cli.command import Control, cli, with_client
from deadreckon.cli.terminal import inform, json_line, print_bytes, print_json, print_result, print_text, results, table
from deadreckon.errors import UsageError
from deadreckon.schemas.wording import counted

FORMATS = ("table", "json", "csv", "parquet")


@cli.command()
@click.argument("query", required=False)
@click.option("--list", "listing", is_flag=True, help="List the shipped queries; with a name, print its SQL.")
@click.option("--task", metavar="ID", help="Let every view hold only this task and those below it.")
@click.option(
    "--format", "form", type=click.Choice(FORMATS, case_sensitive=False), help="[default: by FILE's ending, or table]"
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the result here.")
def sql(
    query: str | None, listing: bool, task: str | None, form: str | None, output: Path | None, as_json: bool
) -> None:
    """Run one SELECT over the views, or a shipped query by its name. With - the query is read from stdin.

    Examples:
      deadreckon sql "SELECT task, op, tool FROM operations WHERE state = 'unknown'"
      deadreckon sql "SHOW TABLES"
      deadreckon sql --list
      deadreckon sql outside-actions --task fix-1 -o actions.csv
    """
    from deadreckon.config.files import decoded

    if listing:
        found = client.queries.shipped_queries(query)
        if query is not None:
            return print_result(found[0], f"-- {found[0].answers}\n{found[0].sql}", as_json)
        rows = [(each.name, each.answers) for each in found]
        return print_result(found, table(("NAME", "ANSWERS"), rows, 100), as_json)
    if query is None:
        raise click.UsageError("give a SELECT, or the name of a query from: deadreckon sql --list")
    if form is None and output is not None:
        form = output.suffix[1:].lower()
        if form not in FORMATS:
            raise click.UsageError("give --format, or let the file's name end in .csv, .json or .parquet")
    if as_json and output is None and form not in (None, "json"):
        raise click.UsageError(f"--json and --format {form} cannot share stdout. Drop one, or add -o FILE.")
    form = form or ("json" if as_json else "table")
    if form == "parquet" and output is None and results().isatty():
        raise UsageError("Parquet is not for a terminal. Add -o FILE.")
    query = decoded(sys.stdin.buffer.read(), "the query") if query == "-" else query
    return _deliver(with_client(_answer, query, task, form), form, output, as_json)


async def _answer(control: Control, query: str, task: str | None, form: str) -> bytes:
    from deadreckon.schemas.values import Payload

    if form == "parquet":
        return await client.queries.parquet(control, query, task)
    columns, rows = await client.queries.rows(control, query, task)
    if form == "json":
        return json_line(client.queries.as_dicts(columns, rows))
    if form == "csv":
        return client.queries.as_csv(columns, rows)
    cells = [[None if cell is None else Payload(cell).text for cell in row] for row in rows]
    return table(columns, cells).encode() + b"\n"


def _deliver(data: bytes, form: str, output: Path | None, as_json: bool) -> None:
    from deadreckon.snapshots.tree import shown

    if output is not None:
        output.write_bytes(data)
        written = {"file": shown(output), "format": form, "bytes": len(data)}
        print_json(written) if as_json else inform(f"wrote {len(data)} bytes to {output}")
    elif form == "table" or (form == "csv" and results().isatty()):
        print_text(data.decode().rstrip("\r\n"))
    else:
        print_bytes(data)


@cli.group()
def projections() -> None:
    """The files that `sql` reads."""


@projections.command()
async def rebuild(control: Control, as_json: bool) -> None:
    """Make the projection again from the stream. Tasks run on meanwhile; queries wait.

    Example:
      deadreckon projections rebuild
    """
    rebuilt = await client.queries.rebuild(control)
    line = f"rebuilt the projection from {counted(rebuilt.events, 'event')} in {rebuilt.seconds:.1f} s"
    print_result(rebuilt, line, as_json)


@projections.command()
async def path(control: Control, as_json: bool) -> None:
    """Bring the projection up to date, and print the path of the script that gives your own DuckDB its views.

    Example:
      duckdb -init "$(deadreckon projections path)"
    """
    script = str(await client.queries.views_script(control))
    print_result({"path": script}, script, as_json)
