"""The demo's own tool, written as a user would write one."""

import json
import os
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from deadreckon import Call, tool


def _ask(body: object = None) -> Any:
    request = Request(os.environ["TICKETS_URL"], json.dumps(body).encode() if body else None)
    with build_opener(ProxyHandler({})).open(request, timeout=20) as response:
        return json.load(response)


@tool(effect="external", settle_within=2)
def create_ticket(call: Call, title: str) -> Any:
    """Open a ticket."""
    return _ask({"title": title, "marker": call.key})


@create_ticket.lookup
def find_ticket(call: Call) -> list[Any]:
    return [ticket for ticket in _ask() if ticket["marker"] == call.key]
