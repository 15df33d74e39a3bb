"""The command that stands between an MCP agent and its servers."""

import click


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
@click.option("--server", "names", multiple=True, metavar="NAME", help="Only this [mcp.NAME]. Repeatable.")
@click.option("--url", help="A streamable HTTP server, in place of those in deadreckon.toml.")
@click.option("--trust", is_flag=True, help="Believe the hints of the server in COMMAND or --url.")
@click.option(
    "--id", "task_id", metavar="ID", help="The task that keeps the ledger.  [default: the same for the same servers]"
)
@click.option(
    "--http", "port", type=click.IntRange(0, 65_535), metavar="PORT", help="Serve on loopback; 0 is any port."
)
@click.option("--json", "as_json", is_flag=True, help="With --http, print the URL and the task's id as JSON.")
def mcp(
    command: tuple[str, ...],
    names: tuple[str, ...],
    url: str | None,
    trust: bool,
    task_id: str | None,
    port: int | None,
    as_json: bool,
) -> None:
    """Be an MCP server that passes calls on to yours, and keeps a ledger of them.

    Give an agent this command in place of its server's. It speaks over stdio, unless --http is given.

    \b
    Examples:
      deadreckon mcp -- python mail_server.py
      deadreckon mcp --url http://127.0.0.1:8000/mcp --id support
      deadreckon mcp --server tickets --http 8765
    """
    if sum(map(bool, (command, names, url))) > 1:
        raise click.UsageError(
            "give only one of --server, --url and a command. Put several servers in deadreckon.toml."
        )
    if trust and not (command or url):
        raise click.UsageError("--trust goes with --url or a command. In deadreckon.toml, write trust = true.")
    if as_json and port is None:
        raise click.UsageError("over stdio, stdout carries the protocol. Drop --json, or add --http PORT.")
    from deadreckon.cli import proxying

    proxying.serve(command, names, url, trust, task_id, port, as_json)


COMMANDS = [mcp]
