"""The demo's own tool, written as a user would write one. Its service ignores keys, so only a lookup can tell."""

from typing import Any

from deadreckon import Call, tool
from deadreckon.testing.rehearsal.local.tools import ask, find_ticket


@tool(effect="external", settle_within=2)
def create_ticket(call: Call, title: str) -> Any:
    """Open a ticket."""
    return ask("POST", "/tickets", {"title": title, "key": call.key})


create_ticket.lookup(find_ticket)
