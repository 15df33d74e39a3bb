"""The command that drafts an MCP server's contracts."""

import click

from deadreckon.cli.command import cli
from deadreckon.cli.terminal import print_bytes, print_json


@cli.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
@click.option("--server", metavar="NAME", help="This [mcp.NAME] of deadreckon.toml.  [default: the only one]")
@click.option("--url", help="A streamable HTTP server.")
@click.option("--name", metavar="NAME", help="Call the table [mcp.NAME].  [default: after the server]")
def draft(command: tuple[str, ...], server: str | None, url: str | None, name: str | None, as_json: bool) -> None:
    """Print a first [mcp] table for a server, from its list of tools. It calls none of them.

    Example:
      deadreckon draft --name mail -- python mail_server.py >> deadreckon.toml
    """
    if sum(map(bool, (command, server, url))) > 1:
        raise click.UsageError("give only one of --server, --url and a command")
    from deadreckon.adapters.mcp_draft import drafting

    made = drafting.draft(command, url, server, name)
    print_json(made) if as_json else print_bytes(made.toml.encode())
