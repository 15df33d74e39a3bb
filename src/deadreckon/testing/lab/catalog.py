"""The lab's services: what their calls and lists look like, and what each does about a repeat."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

KEY_ARGUMENT = "idempotency_key"
OTHERS_EVERY_SECONDS = 600.0
"""How often someone else adds an entry to each list."""


@dataclass(frozen=True)
class Api:
    """A tool that writes, and the tool that lists what was written."""

    write: str
    read: str | None
    place: str
    """The argument that says where. The read takes it too."""
    content: str
    renamed: str
    """What `content` is called after a change of schema."""
    id: str = "id"
    time: str | None = None
    window: int | None = None
    """The read lists only so many of the newest entries."""
    takes_key: bool = False


@dataclass(frozen=True)
class ServiceKind:
    name: str
    api: Api
    place: str
    lag: float | None
    """How far its reads are behind. None if it has no read."""
    keys: bool = False
    refuses_repeats: bool = False
    reversible: bool = True
    rows: int = 1
    recent: float = 90.0
    """How many seconds before the task someone did the very same."""

    def arguments(self, words: str) -> Json:
        """Of a call that does the task."""
        rows = [{"line": row, "note": words} for row in range(self.rows)]
        return {self.api.place: self.place, self.api.content: rows if self.rows > 1 else words}

    def items(self, arguments: Json) -> dict[int, Json]:
        """By row, the fields that a list shows of each effect of this call."""
        content = arguments.get(self.api.content) or arguments[self.api.renamed]
        return {row["line"]: row for row in content} if self.rows > 1 else {0: {self.api.content: content}}


_CHARGES = Api("charge", "charges", "customer", "memo", "description", time="at", takes_key=True)
_REFUNDS = Api("refund", None, "charge", "reason", "note")
_TICKETS = Api("open_ticket", "tickets", "queue", "title", "summary", time="opened")
_MAIL = Api("send_mail", "sent", "to", "subject", "headline", id="message_id")
_POSTS = Api("publish", "feed", "site", "text", "body", time="posted", window=20, takes_key=True)
_ROWS = Api("insert", "select", "table", "rows", "records")
_DEPLOYS = Api("deploy", "deploys", "app", "version", "release", window=20)

SERVICES = (
    ServiceKind("billing", _CHARGES, "c-17", 0, keys=True),
    ServiceKind("refunds", _REFUNDS, "ch-4", None, refuses_repeats=True, reversible=False),
    ServiceKind("tickets-list", _TICKETS, "listed", 0),
    ServiceKind("tickets-search", _TICKETS, "indexed", 120),
    # With no time, an entry that the lag still hid before the call could not be told from the call's own by anyone.
    ServiceKind("mail", _MAIL, "team@example.com", 120, reversible=False, recent=300),
    ServiceKind("social", _POSTS, "blog", 180),
    ServiceKind("social-keyed", _POSTS, "forum", 180, keys=True),
    ServiceKind("social-no-read", _POSTS, "wire", None),
    ServiceKind("data", _ROWS, "orders", 0, rows=4),
    ServiceKind("deploys", _DEPLOYS, "shop", 0),
)
APIS = tuple(dict.fromkeys(service.api for service in SERVICES))
