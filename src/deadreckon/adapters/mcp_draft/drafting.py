"""Lists a server's tools, calls none, and drafts its table."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing

from mcp import types
from msgspec import Struct
from msgspec.structs import replace

from deadreckon.adapters.mcp_draft import address, table
from deadreckon.adapters.mcp_proxy.launch import configured_servers, given_server
from deadreckon.config import settings as configuration
from deadreckon.config.settings import Settings
from deadreckon.errors import ToolError, UsageError
from deadreckon.log.masking import Mask
from deadreckon.mcp.sessions import Sessions
from deadreckon.schemas import limits
from deadreckon.schemas.mcp import McpServer

_OPENING = [
    "# What is under a CONFIRM is a guess, and so are its numbers. Uncomment it only if the answer is yes,",
    "# since a contract that claims too much causes duplicates. The rest is what the server or your settings say.",
]


class Draft(Struct, frozen=True, kw_only=True):
    version: int = 1
    server: str
    toml: str
    variables: list[str]
    """Those that stand for values which may be credentials."""


def _mask(settings: Settings, server: McpServer, withheld: Mapping[str, str]) -> Mask:
    """For a server that repeats what it was given. A plain word is left alone, since tools' names have those."""
    texts = server.url or "", *server.args, *server.headers.values(), *server.env.values()
    forms = re.findall(r"\$\{(?:env:)?(\w+)", " ".join(texts))
    named = {*settings.secrets, *forms, *filter(address.SECRET_NAME.search, os.environ)}
    given = {name: os.environ[name] for name in named if name in os.environ} | dict(withheld)
    parts = [(name, part) for name, each in given.items() for part in (each, *re.split(r"[\s/:@?&=]", each))]
    long = [(name, part) for name, part in parts if len(part) >= limits.SHORTEST_SECRET_CHARS and part.isprintable()]
    secret = [(name, part) for name, part in long if not (re.fullmatch("[a-z_-]{1,15}", part) or os.path.exists(part))]
    return Mask({f"{name} {number}": part for number, (name, part) in enumerate(secret, 1)})


def write(name: str, server: McpServer, listed: Sequence[types.Tool], where: address.Address, mask: Mask) -> Draft:
    opening = list(_OPENING)
    if where.withheld:
        variables = ", ".join(where.withheld)
        opening += table.comment(f"What may be a credential is left out. Set these, or write the values: {variables}.")
    blocks = [opening, *table.Table(name, server, listed, mask).blocks(where.terms)]
    text = "\n\n".join("\n".join(block) for block in blocks if block)
    return Draft(server=name, toml=f"{text}\n", variables=list(where.withheld))


def _chosen(settings: Settings, wanted: str | None) -> tuple[str, McpServer]:
    if wanted is None and len(settings.mcp) != 1:
        known = f"--server with one of: {', '.join(settings.mcp)}; or give " if settings.mcp else ""
        raise UsageError(f"name the server to draft a table for. Give {known}--url URL, or its command after --.")
    return next(iter(configured_servers(settings, [] if wanted is None else [wanted]).items()))


def draft(command: Sequence[str], url: str | None, wanted: str | None, name: str | None) -> Draft:
    """For a command, a URL, or a server in the settings. What the settings state of that one is kept."""
    if name is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", name):
        raise UsageError("--name goes before each tool's name, so it is 1 to 32 of A-Z, a-z, 0-9, _ and -.")
    settings = configuration.load()
    if command or url:
        server = given_server(command, url, False)
        own_name = address.default_name(server)
    else:
        own_name, server = _chosen(settings, wanted)
    name = name or own_name
    where = address.Address(name, server, with_env=not command)
    mask = _mask(settings, server, where.withheld)
    logging.getLogger("mcp").addHandler(logging.NullHandler())  # the SDK would quote a server's stray output unmasked
    try:
        with closing(Sessions()) as sessions:
            listed = sessions.listed(name, server)
    except ToolError as error:
        raise ToolError(mask.value(str(error))) from None
    if settings.config is not None and server.cwd == str(settings.config.parent):
        server = replace(server, cwd=None)
    return write(name, server, listed, where, mask)
