"""The `console` command."""

from typing import Any

import click

from deadreckon.cli import options


@click.command()
@click.option("--listen", default="127.0.0.1:7878", show_default=True, metavar="[HOST:]PORT", help="0: any free port.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="A host name by which browsers reach it.")
@options.actor
@options.as_json
def console(actor: str | None, **flags: Any) -> None:
    """Serve a web page with tasks, live timelines, file changes, reports and the inbox, until interrupted.

    Open the link that it prints. Whoever has that link reads and decides as you.

    \b
    Examples:
      deadreckon console
      deadreckon console --listen 9000 --by dana
    """
    from deadreckon.console import serving

    serving.serve(actor, **flags)


COMMANDS = (console,)
