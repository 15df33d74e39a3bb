"""The tools under rehearsal. Put your own in their place."""

import json
import os
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from deadreckon import Call, Rejected, tool
from deadreckon.toolbox.shared_file import write_shared_file

share = write_shared_file(os.environ["SHARED_FOLDER"])


def ask(method: str, path: str, body: object = None) -> Any:
    data = json.dumps(body).encode() if body else None
    request = Request(os.environ["TICKETS_URL"] + path, data, method=method)
    request.add_header("Authorization", os.environ["TICKETS_TOKEN"])
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=20) as response:
            return json.load(response)
    except HTTPError as error:
        if error.code == 401:
            raise Rejected("the token is not valid") from error
        raise


@tool(effect="external", key_ttl=3600, settle_within=1, timeout=30, resource="the local ticket service")
def create_ticket(call: Call, title: str) -> Any:
    """Open a ticket."""
    return ask("POST", "/tickets", {"title": title, "key": call.key})


@create_ticket.lookup
def find_ticket(call: Call) -> Any:
    return ask("GET", f"/search/{call.key}")


@create_ticket.revoke
def revoke_token() -> Any:
    return ask("DELETE", "/token")
