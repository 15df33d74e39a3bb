"""What `console` does."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from deadreckon.cli import http, session
from deadreckon.cli.terminal import inform, print_json, print_text
from deadreckon.client.control import ControlClient
from deadreckon.concurrency.signals import until_signalled
from deadreckon.console.api import Api
from deadreckon.console.site import Site
from deadreckon.log import outages


def serve(actor: str | None, listen: str, hosts: tuple[str, ...], as_json: bool) -> None:
    http.address(listen)  # a usage error, before any server starts

    async def until_interrupted(client: ControlClient) -> None:
        await until_signalled(lambda: _serve(client, listen, hosts, as_json), lambda: None)

    session.with_client(until_interrupted, actor=actor, outage=float("inf"))


async def _serve(client: ControlClient, listen: str, hosts: tuple[str, ...], as_json: bool) -> None:
    api, token = Api(client), secrets.token_urlsafe(32)
    async with api.board.watching(), http.serving(listen, Site(api, token, hosts).respond) as url:
        if not ipaddress.ip_address(urlsplit(url).hostname or "").is_loopback:
            inform("Other machines can reach this address, and nothing is encrypted. Put a TLS proxy in front of it.")
        inform("The console runs until Ctrl-C. Whoever has this link reads and decides as you:")
        # A browser sends a fragment to no server, so the token stays out of logs and Referer headers.
        link = f"{url}/#token={token}"
        if as_json:
            print_json({"url": link, "token": token})
        else:
            print_text(link)
        await outages.end_on_restore(client.context.log)
