"""What a command's watch and gateway tell the ledger, and what they are answered."""

from collections.abc import Callable
from typing import Literal

import msgspec

from deadreckon.schemas.values import Policy, Value

KEPT_REPLY_BYTES = 16 * 1024
READ_BODY_BYTES = 1024 * 1024
"""A contract reads a request or a reply only if its body is smaller."""
CONNECT = "CONNECT"
"""The method of a request that stands for a connection, so that a person can approve it."""
KEY_HEADER = "Idempotency-Key"
"""Where a command's own key is looked for, unless the host's contract names another header."""


class Address(Value, frozen=True):
    name: str
    """`host:port` in lower case, with `localhost` for all of loopback and IPv6 in brackets, or `unix:/path`.

    Empty if it is not known.
    """
    also: tuple[str, ...] = ()
    """Other names of it in the same form: the numbers of a name, or the policy's names for a number."""

    def meets(self, other: "Address") -> bool:
        """Two names that only share a number are different hosts, as behind a CDN."""
        return self.name == other.name or self.name in other.also or other.name in self.also


class Ref(Value, frozen=True, array_like=True):
    """One update in a Git push."""

    name: str
    old: str
    new: str


class Write(Value, frozen=True):
    """What is recorded of a request. Every digest in it is keyed, so none gives a credential away."""

    method: str
    scheme: str
    address: Address
    path: str
    """With `~` and a digest in place of each segment that looks like a token."""
    digest: str
    size: int = 0
    key: str | None = None
    """A digest of the command's own idempotency key."""
    refs: tuple[Ref, ...] = ()
    needs_approval: bool = False
    """By the path as it was sent."""
    routes: tuple[str, ...] = ()
    """Those with a contract that it is on, by that path too."""
    fits: tuple[str, ...] = ()
    misfits: tuple[str, ...] = ()
    """The marks of those routes' cases. One that is in neither list may or may not hold for it."""
    items: tuple[str, ...] = ()
    """A digest of each item of its batch."""

    @classmethod
    def of_connection(cls, address: Address) -> "Write":
        return cls(CONNECT, "", address, "", "")

    @property
    def url(self) -> str:
        name = self.address.name.removesuffix({"http": ":80", "https": ":443"}.get(self.scheme, ""))
        return f"{self.scheme}://{name}{self.path}" if self.scheme else name


class Terms(Value, frozen=True):
    """What a command's watch and gateway need to know before it starts."""

    task: str
    """In the environment of all the task's commands and jobs, so that their servers are known as its own."""
    policy: Policy
    forbidden: tuple[str, ...] = ()
    """Addresses of our own, through which a command could approve or resolve."""
    is_wrapped: bool = False
    """The command may be an agent, with a model and logins of its own."""
    agents_routes: dict[str, tuple[str, ...]] | None = None
    """If it is an agent that we know: by host, the routes of its own traffic."""


class Report(Value, frozen=True, tag=True):
    pass


class Reaching(Report, frozen=True):
    """Asked before the first byte goes to an address, once for each command and `how`."""

    address: Address
    how: Literal["read", "connection"]
    is_past: bool = False
    """A job did so while its task had no lease, so there is nothing left to refuse."""


class Sending(Report, frozen=True):
    """Asked when a write has been received whole, before any of it goes on."""

    address: Address
    scheme: Literal["http", "https"]
    method: str
    path: str
    """As it was sent, without the query."""
    digest: str
    """SHA-256 of the query and the body."""
    size: int
    key: str | None = None
    """The command's own idempotency key."""
    refs: tuple[Ref, ...] = ()
    query: bytes = b""
    body: bytes | None = None
    """Decompressed. None if it is too large for a contract to read. This report is never written anywhere."""
    content_type: str = ""


class Answered(Report, frozen=True):
    """Told once for each write that passed, before the command can have the whole reply."""

    op: str
    attempt: int
    status: int | None = None
    reply: bytes = b""
    """The start of the body, decompressed."""
    problem: str | None = None
    """Why there is no status, or why a push was rejected in spite of one. It holds no header, path or query."""
    sent: bool = True
    """False if not one byte of the request left."""
    missed: bool = False
    """The command was already gone."""
    broke_off: bool = False
    """The `problem` beside a status is that the reply is incomplete. A push's status alone says nothing of its fate."""
    took_some: bool = False
    """The server rejected only some of a push's refs."""
    is_whole: bool = True
    """Whether `reply` is all of the body."""
    headers: bytes = b""
    """The lines that still hold for that body, once it is decompressed and unchunked."""


class Prompting(Report, frozen=True):
    """Asked before a wrapped command's request to its model leaves."""


class Missed(Report, frozen=True):
    """The command went before it had the whole reply. This may come before `Answered`, or after."""

    op: str


class Advertised(Report, frozen=True):
    """What a Git server has just said that its refs are, which can settle an earlier push."""

    address: Address
    path: str
    """The one that a push to this repository has."""
    refs: dict[str, str]


class Passage(Value, frozen=True):
    refusal: str | None = None
    """Why nothing may be sent, in words for the model."""
    status: int = 409
    """For the refusal."""
    op: str = ""
    attempt: int = 0
    headers: dict[str, str] = msgspec.field(default_factory=dict)
    """To add to the request."""
    is_read: bool = False
    """By its arguments it changes nothing, so it has no operation."""
    after_lookup: bool = False
    """A lookup was asked first, which may have taken long."""
    whole_from: int | None = None
    """With this status or a higher one, the reply's whole body is needed."""
    reply: bytes | None = None
    """An HTTP message for the command. Nothing is sent."""
    is_held: bool = False
    """The refusal lasts until a person or a lookup has settled something."""


AnyReport = Reaching | Sending | Answered | Missed | Advertised | Prompting
Accounts = Callable[[AnyReport], Passage]
"""Returns once the report is in the log. Any thread may call it but the event loop's, and it never raises."""
