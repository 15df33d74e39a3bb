"""Commands that run services, the MCP proxy and the console."""

from functools import partial
from typing import Any

import click

from deadreckon.cli import options
from deadreckon.cli.command import Control, cli, with_client
from deadreckon.cli.terminal import inform, print_json, print_result, reserve_stdout

SERVICES = ("nats", "control", "agent", "executor", "snapshotter", "reconciler", "projector")


_serving_options = options.together(
    options.tools,
    click.option("--pool", default="default", show_default=True, metavar="NAME", help="Serve this pool's tasks."),
    click.option("--concurrency", type=int, metavar="N", help="Tasks that it holds at once.  [default: 32]"),
    options.sandbox,
    options.gateway,
    click.option("--listen", metavar="[HOST:]PORT", help="Serve /healthz and /metrics here."),
)


def _serve(names: tuple[str, ...], pool: str, as_json: bool, **flags: Any) -> None:
    from deadreckon.config.flags import from_flags
    from deadreckon.fleet import serving

    settings = from_flags(flags)
    reserve_stdout()
    serving.serve(settings, names, pool, inform, lambda served: print_json(served) if as_json else None)


@cli.command()
@_serving_options
def up(**flags: Any) -> None:
    """Run NATS and all six services, until interrupted.

    Example:
      deadreckon up --tools tools.py &
      deadreckon run "Triage the logs" --model openai:gpt-6.2-sol --pool default
    """
    _serve(SERVICES, **flags)


@cli.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...", type=click.Choice(SERVICES, False))
@_serving_options
def serve(names: tuple[str, ...], **flags: Any) -> None:
    """Run some of: nats, control, agent, executor, snapshotter, reconciler, projector.

    An executor needs a snapshotter with the same DEADRECKON_HOME, and an agent in the same pool.
    SIGTERM drains: what is in flight finishes, and the tasks move to other workers.

    Examples:
      deadreckon serve nats control reconciler projector
      deadreckon serve agent executor snapshotter --pool billing --tools billing.py
    """
    _serve(tuple(dict.fromkeys(names)), **flags)


@cli.command(hidden=True)
@click.argument("roles", nargs=-1)
def background(roles: tuple[str, ...]) -> None:
    """What other commands start when their home lacks it. Each ROLE=FD passes that role's lock."""
    from deadreckon.fleet import serving

    serving.background({role: int(descriptor) for role, _, descriptor in (each.partition("=") for each in roles)})


@cli.command(context_settings={"allow_interspersed_args": False})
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
    from deadreckon.adapters.mcp_proxy import launch

    def announce(task_id: str, where: str) -> None:
        inform(f"deadreckon: serving MCP on {where}. The ledger: deadreckon show {task_id}")
        if as_json:
            print_json({"url": where, "task": task_id})

    launch.serve(command, names, url, trust, task_id, port, announce)


@cli.command()
@click.option("--listen", default="127.0.0.1:7878", show_default=True, metavar="[HOST:]PORT", help="0: any free port.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="A host name by which browsers reach it.")
@options.actor
def console(listen: str, hosts: tuple[str, ...], actor: str | None, as_json: bool) -> None:
    """Serve a web page with tasks, live timelines, file changes, reports and the inbox, until interrupted.

    Open the link that it prints. Whoever has that link reads, decides and runs tasks as you.

    Examples:
      deadreckon console
      deadreckon console --listen 9000 --by dana
    """
    from deadreckon.concurrency.loops import until_signalled
    from deadreckon.console import server
    from deadreckon.host import web_server

    def announce(link: server.Link) -> None:
        if not link.is_loopback:
            inform("Other machines can reach this address, and nothing is encrypted. Put a TLS proxy in front of it.")
        inform("The console runs until Ctrl-C. Whoever has this link reads, decides and runs tasks as you:")
        print_result(link, link.url, as_json)

    async def work(control: Control) -> None:
        await until_signalled(partial(server.serve, control, listener, hosts, announce), type(None))

    with web_server.listen(listen) as listener:
        with_client(work, actor=actor, outage=float("inf"))
