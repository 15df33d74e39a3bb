"""Commands that say what a reset leaves behind."""

import os
from typing import TYPE_CHECKING, Any, Literal

import click

from deadreckon import client
from deadreckon.cli import options
from deadreckon.cli.command import cli, with_client
from deadreckon.cli.terminal import inform, print_json, print_text, reserve_stdout

if TYPE_CHECKING:
    from deadreckon.projections.views.documents import Document

_Form = Literal["text", "markdown", "json"]
_markdown = click.option("--markdown", is_flag=True, help="Print Markdown.")


def _form(markdown: bool, as_json: bool) -> _Form:
    if markdown and as_json:
        raise click.UsageError("choose one of --markdown and --json")
    return "json" if as_json else "markdown" if markdown else "text"


def show_document(value: object, document: "Document", form: _Form) -> None:
    from deadreckon.projections.views.documents import render

    return print_json(value) if form == "json" else print_text(render(document, form))


@cli.command()
@options.task_id
@_markdown
def report(task_id: str, markdown: bool, as_json: bool) -> None:
    """Say which files returned, which remote changes remain, which access was withdrawn, and what needs a person.

    Examples:
      deadreckon report fix-1
      deadreckon report fix-1 --markdown > incident.md
    """
    from deadreckon.projections.views import outlines

    form, built = _form(markdown, as_json), with_client(client.reports.report, task_id)
    show_document(built, outlines.of_report(built), form)


@cli.command()
@click.argument("task_id", metavar="[ID]", required=False)
@options.tools
@click.option("--model", metavar="MODEL", help="As for `run`.")
@options.sandbox
@click.option("--check", is_flag=True, help="Exit with 1 if anything is undeclared.")
@_markdown
def inventory(task_id: str | None, check: bool, markdown: bool, as_json: bool, **flags: Any) -> int:
    """List every connection that leaves the recovery boundary: of a task, or else of the settings here.

    Examples:
      deadreckon inventory --tools tools.py --sandbox --check
      deadreckon inventory fix-1
    """
    from deadreckon.config.flags import from_flags
    from deadreckon.projections.views import outlines

    form = _form(markdown, as_json)
    if task_id is None:
        settings = from_flags(flags)
        reserve_stdout()
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # or boto3 would ask for credentials as a tool is made
        found = client.inventories.of_settings(settings)
    elif any(value not in (None, ()) for value in flags.values()):
        raise click.UsageError(
            "a task's tools, model and sandbox are those that it recorded. Drop the ID or the flags."
        )
    else:
        found = with_client(client.inventories.of_task, task_id)
    show_document(found, outlines.of_inventory(found), form)
    if check and found.undeclared:
        inform(f"Not fully declared: {', '.join(each.name for each in found.connections if each.undeclared)}")
        return 1
    return 0
