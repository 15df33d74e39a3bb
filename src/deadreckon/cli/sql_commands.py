"""Commands on the projection."""

from pathlib import Path

import click

from deadreckon.cli import options

FORMATS = ("table", "json", "csv", "parquet")


@click.command()
@click.argument("query", required=False)
@click.option("--list", "listing", is_flag=True, help="List the shipped queries; with a name, print its SQL.")
@click.option("--task", metavar="ID", help="Let every view hold this task alone.")
@click.option(
    "--format", "form", type=click.Choice(FORMATS, case_sensitive=False), help="[default: by FILE's ending, or table]"
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the result here.")
@options.as_json
def sql(
    query: str | None, listing: bool, task: str | None, form: str | None, output: Path | None, as_json: bool
) -> None:
    """Run one SELECT over the views, or a shipped query by its name. With - the query is read from stdin.

    \b
    Examples:
      deadreckon sql "SELECT task, op, tool FROM operations WHERE state = 'unknown'"
      deadreckon sql "SHOW TABLES"
      deadreckon sql --list
      deadreckon sql outside-actions --task fix-1 -o actions.csv
    """
    from deadreckon.cli import querying, session

    if listing:
        return querying.list_shipped(query, as_json)
    if query is None:
        raise click.UsageError("give a SELECT, or the name of a query from: deadreckon sql --list")
    if form is None and output is not None:
        form = output.suffix[1:].lower()
        if form not in FORMATS:
            raise click.UsageError("give --format, or let the file's name end in .csv, .json or .parquet")
    if as_json and output is None and form not in (None, "json"):
        raise click.UsageError(f"--json and --format {form} cannot share stdout. Drop one, or add -o FILE.")
    form = form or ("json" if as_json else "table")
    return session.with_client(querying.sql, querying.statement(query), task, form, output, as_json)


@click.group()
def projections() -> None:
    """The files that `sql` reads."""


@projections.command()
@options.as_json
def rebuild(as_json: bool) -> None:
    """Make the projection again from the stream. Tasks run on meanwhile; queries wait.

    \b
    Example:
      deadreckon projections rebuild
    """
    from deadreckon.cli import querying, session

    session.with_client(querying.rebuild, as_json)


@projections.command()
@options.as_json
def path(as_json: bool) -> None:
    """Bring the projection up to date, and print the path of the script that gives your own DuckDB its views.

    \b
    Example:
      duckdb -init "$(deadreckon projections path)"
    """
    from deadreckon.cli import querying, session

    session.with_client(querying.path, as_json)


COMMANDS = (sql, projections)
