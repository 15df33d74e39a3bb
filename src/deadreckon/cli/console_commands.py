"""The `console` command."""

from functools import partial

import click

from deadreckon.cli import options
from deadreckon.cli.command import cli, with_client
from deadreckon.cli.terminal import inform, print_result


@cli.command()
@click.option("--listen", default="127.0.0.1:7878", show_default=True, metavar="[HOST:]PORT", help="0: any free port.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="A host name by which browsers reach it.")
@options.actor
def console(listen: str, hosts: tuple[str, ...], actor: str | None, as_json: bool) -> None:
    """Serve a web page with tasks, live timelines, file changes, reports and the inbox, until interrupted.

    Open the link that it prints. Whoever has that link reads and decides as you.

    Examples:
      deadreckon console
      deadreckon console --listen 9000 --by dana
    """
    from deadreckon.concurrency.signals import until_signalled
    from deadreckon.console import server
    from deadreckon.host import web_server

    def announce(link: server.Link) -> None:
        if not link.is_loopback:
            inform("Other machines can reach this address, and nothing is encrypted. Put a TLS proxy in front of it.")
        inform("The console runs until Ctrl-C. Whoever has this link reads and decides as you:")
        print_result(link, link.url, as_json)

    with web_server.listen(listen) as listener:
        with_client(
            lambda client: until_signalled(partial(server.serve, client, listener, hosts, announce), type(None)),
            actor=actor,
            outage=float("inf"),
        )
