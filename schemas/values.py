"""Values that events and commands share."""

import math
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from deadreckon.schemas import limits
from deadreckon.schemas.answers import ErrorRule, Filled, Matching, Sign, Typed
from deadreckon.schemas.subjects import NAME_PATTERN

# The lookahead stands in for \Z, which JSON Schema lacks: $ alone accepts a final newline.
Name = Annotated[str, Meta(pattern=f"^{NAME_PATTERN}$(?!\\n)")]
Note = Annotated[str, Meta(max_length=limits.NOTE_CHARS)]
Count = Annotated[int, Meta(gt=0, lt=2**53)]
Index = Annotated[int, Meta(ge=0, lt=2**53)]
Seconds = Annotated[float, Meta(gt=0, le=10 * 365 * 86_400)]
Dollars = Annotated[float, Meta(gt=0, le=1e9)]

Api = Literal["chat", "responses", "messages"]
Status = Literal["running", "waiting", "needs_decision", "completed", "completed_with_doubts", "failed", "stopped"]
FilesChoice = Literal["keep", "restore", "snapshot", "git"]
Mode = Literal["enabled", "shadow", "disabled"]
Verdict = Literal["happened", "not-happened", "partly", "unknown"]
OnUnknown = Literal["hold", "continue"]
StopScope = Literal["exchange", "job", "all"]
ActorRole = Literal["submit", "approve", "audit", "administer"]
Actor = Annotated[str, Meta(min_length=1, max_length=128)]

OWN_LOOP = "program"
"""In place of a model: the task's loop is a user's program."""
ANY_COMMAND = "command"
CallName = Annotated[str, Meta(min_length=1, max_length=limits.CALL_NAME_CHARS)]

DEFAULT_EXCLUDES = ("__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache")


class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    """The base of everything on the wire. Add fields with defaults; never rename or remove one."""


class Blob(Value, frozen=True):
    """Bytes in the task's encrypted store."""

    id: str
    size: int
    kind: Literal["json", "bytes", "reply"]
    """A reply is of what passed between a command and a service. It may hold credentials, so no person is shown it."""


class Payload(Value, frozen=True):
    """A JSON value, or an excerpt of it together with the blob that holds all of it."""

    value: Any = None
    blob: Blob | None = None

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else msgspec.json.encode(self.value).decode()

    def copied(self) -> Any:
        """The value, for code that may change it. A task's state outlives a run, and the next must get the same."""
        return msgspec.to_builtins(self.value)

    @property
    def without_reply(self) -> "Payload":
        """What anyone but the model may have of it."""
        return Payload(self.value) if self.blob is not None and self.blob.kind == "reply" else self


class Image(Value, frozen=True):
    """A picture in a tool's result, in a form and size that models take."""

    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
    blob: Blob


class Clock(Value, frozen=True, array_like=True):
    """Ties a time of day to a clock that nobody can set."""

    boot: str
    """Names one run of one machine."""
    offset: float
    """The time of day less the seconds since that boot. It changes only when the time of day is stepped."""


class Attachment(Value, frozen=True):
    """Encrypted bytes: in the event if they are few, so that they outlive the store."""

    digest: str
    sealed: bytes = b""
    blob: Blob | None = None


class GitState(Value, frozen=True):
    """What Git reconstruction needs. The patch leads from `head` to the working files."""

    is_repository: bool = False
    remote: str | None = None
    branch: str | None = None
    head: str | None = None
    commits: Attachment | None = None
    """A bundle of the commits that the remote lacks."""
    patch: Attachment | None = None
    lacks: tuple[str, ...] = ()


class Snapshot(Value, frozen=True):
    """A pointer to a durable snapshot. The lists are samples; the snapshot's manifest has them whole."""

    id: str
    entries: int
    size: int
    added_bytes: int = 0
    stored_bytes: int = 0
    """The size of all of the task's packs."""
    excluded: int = 0
    skipped: tuple[str, ...] = ()
    unstable: tuple[str, ...] = ()
    git: GitState | None = None
    git_only: bool = False
    """No snapshot was stored, and `id` is a digest of `git`."""
    generation: int = 0
    """How many clean-ups had begun when it was taken. It may be committed only while that is still so."""
    copied_from: str | None = None
    """For a fork's first: the parent's folder, to which links in these files may lead."""
    seconds: float = 0.0
    """How long it took."""


class Usage(Value, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of the input that was read from the provider's cache."""
    cache_write_tokens: int = 0
    """The part of the input that was written to it."""
    reasoning_tokens: int = 0
    """A part of the output."""
    cost: float | None = None
    """In US dollars, if the price is known."""

    def __add__(self, other: "Usage") -> "Usage":
        *counts, _ = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        cost = self.cost if other.cost is None else round((self.cost or 0.0) + other.cost, 10)
        return Usage(*map(sum, counts), cost=cost)  # type: ignore[misc]


class RequestForm(Value, frozen=True):
    """What shaped a request beside the task's memory: the worker's environment, and what its server refuses."""

    api: Api = "chat"
    cached: bool = False
    """Whether it asks for prompt caching."""
    images: bool = True
    generation: int = 0
    """Replies go back in the provider's own form only within one generation. It rises when the server refuses them."""
    max_output: int = 16_384
    """For the Messages API, which needs a limit."""
    window: int | None = None
    """The model's context in tokens, if it is known."""


class Sandbox(Value, frozen=True):
    """What a sandboxed command gets beyond the workspace and the system's programs."""

    network: bool = False
    shared: tuple[str, ...] = ()
    """Folders that it may write, and that no snapshot holds."""
    readable: tuple[str, ...] = ()
    environment: tuple[str, ...] = ()

    @property
    def sealed(self) -> bool:
        """Whether a command can change nothing but the workspace."""
        return not self.network and not self.shared


class Setup(Value, frozen=True):
    """How a task runs. Recorded, so that any later process can resume it."""

    model: str
    model_options: dict[str, Any] = msgspec.field(default_factory=dict)
    options_override_file: bool = False
    """`model_options` came from the environment or a program, so the settings file does not change them."""
    workspace: str | None = None
    source: str | None = None
    exclude: tuple[str, ...] = DEFAULT_EXCLUDES
    cachedir_tag: bool = False
    snapshots: Mode | None = None
    """None leaves it to the worker's own setting."""
    tools: tuple[str, ...] = ()
    directory: str | None = None
    config: str | None = None
    pool: Name | None = None
    strict: bool = False
    max_turns: Count | None = None
    max_tokens: Count | None = None
    max_cost: Dollars | None = None
    compact_at: Count | None = None
    """None follows the model's window."""
    outage_seconds: Annotated[float, Meta(ge=0, le=1e9)] = 3600.0
    command_timeout: Seconds = 600.0
    sandbox: Sandbox | None = None
    gateway: bool = True
    """Whether commands run under the connection watch and the gateway."""
    program: Name | None = None
    """The name of a registered program. Any worker that has it runs it."""
    only_tools: tuple[str, ...] | None = None
    """For a child: the only tools that its model gets."""
    wrapped: Name | None = None
    """What `wrap` runs in it: "command", or the name of an agent whose conversation is kept."""

    @property
    def starts_anew(self) -> bool:
        """Its command remembers nothing, so each run makes the same writes again."""
        return self.wrapped == ANY_COMMAND

    @property
    def own_loop(self) -> bool:
        return self.model == OWN_LOOP

    @property
    def has_our_commands(self) -> bool:
        """Whether a tool named `shell` is ours, and not a program's."""
        return not self.own_loop or self.wrapped is not None

    @property
    def run_by_user(self) -> bool:
        """Its loop is one that we cannot start, such as a `client.task` block."""
        return self.own_loop and self.program is None

    @property
    def has_workspace(self) -> bool:
        return self.workspace is not None or self.source is not None


class Retention(Value, frozen=True):
    """A snapshot is kept if either of the first two rules keeps it."""

    keep_last: Annotated[int, Meta(ge=0, lt=2**53)] = 100
    keep_days: Annotated[float, Meta(ge=0, le=1e6)] = 30.0
    grace_seconds: Annotated[float, Meta(ge=0, le=1e9)] = 3600.0
    """Younger packs are spared, so that a long checkpoint need not start over. Safety does not depend on it."""
    prune_days: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    """A finished task goes altogether when it has had no event for so long."""
    audit_folder: Annotated[str, Meta(min_length=1)] | None = None
    """Where it then leaves a bundle."""


class Case(Typed, frozen=True, kw_only=True):
    """Terms that hold only for calls with these arguments. Each has one value, or a list of them."""

    arguments: dict[str, Any]
    effect: Literal["none", "external"] | None = None
    key_ttl: Seconds | None = None
    idempotent: bool | None = None
    lookup: bool | None = None
    settle_within: Seconds | None = None
    approval: bool | None = None
    on_unknown: OnUnknown | None = None
    repeatable: bool | None = None

    def __post_init__(self) -> None:
        if not self.arguments:
            raise ValueError('a case needs the arguments for which it holds, as in arguments = { platform = "x" }')
        if self.lookup:
            raise ValueError("a case can only switch the tool's lookup off, with lookup = false")


class HostLookup(Matching, frozen=True, kw_only=True):
    url: Filled
    """It may hold `{key}` and `{arguments.X}`."""
    headers: dict[str, str] = msgspec.field(default_factory=dict)
    """Their values name variables, as `${NAME}`."""
    receipts: Filled | None = None
    """The field of a page that holds the list, if the page is not itself the list."""


class HostRoute(Value, frozen=True, kw_only=True):
    """A route plays the part of a tool. A request's arguments are its body, its query and the path's `{names}`."""

    key_ttl: Seconds | None = None
    idempotent: bool | None = None
    lookup: HostLookup | bool | None = None
    """False switches off the host's."""
    settle_within: Seconds | None = None
    approval: bool = False
    batch: Filled | None = None
    errors: tuple[ErrorRule, ...] = ()
    error_if: Sign | None = None
    when: tuple[Case, ...] = ()


class Host(Value, frozen=True):
    """The contract of a host that commands reach. A route is "METHOD /path", with globs, or "push"."""

    key_header: Annotated[str, Meta(pattern="^[A-Za-z0-9_-]+$(?!\\n)")] | None = None
    """The gateway puts the operation's key in it, unless the command sends a key of its own there."""
    key_ttl: Seconds | None = None
    lookup: HostLookup | None = None
    settle_within: Seconds | None = None
    reads: tuple[str, ...] = ()
    approval: tuple[str, ...] = ()
    tunnel: bool = False
    scratch: bool = False
    """Nothing done there needs to be settled."""
    errors: tuple[ErrorRule, ...] = ()
    error_if: Sign | None = None
    routes: dict[str, HostRoute] = msgspec.field(default_factory=dict)


class Policy(Value, frozen=True):
    """Who may use and approve what. Tool names may be glob patterns; None means everyone."""

    require_approval: tuple[str, ...] = ()
    approvers: tuple[str, ...] | None = None
    approval_ttl: Seconds = 86_400.0
    permissions: dict[str, tuple[str, ...]] | None = None
    deny_hosts: tuple[str, ...] = ()
    hosts: dict[str, Host] = msgspec.field(default_factory=dict)
    """By `name`, `name:port` or `unix:/path`, with globs."""


def as_time(at: float) -> datetime:
    """A stated pause can reach past the end of the calendar."""
    return datetime.fromtimestamp(min(at, datetime(9999, 1, 1, tzinfo=UTC).timestamp()), UTC)


def shorten(text: str, limit: int = limits.NOTE_CHARS) -> str:
    """Valid Unicode of at most `limit` characters."""
    text = text[: limit + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= limit else text[: limit - 1] + "…"


def problem_with(value: object) -> str | None:
    """Why a value parsed from JSON could not be stored and read back the same, or None."""
    pending = [(value, 0)]
    while pending:
        item, depth = pending.pop()
        if depth > limits.NESTING_LEVELS:
            return f"they nest deeper than {limits.NESTING_LEVELS} levels"
        if isinstance(item, dict):
            pending += [(part, depth + 1) for pair in item.items() for part in pair]
        elif isinstance(item, list):
            pending += [(part, depth + 1) for part in item]
        elif isinstance(item, float) and not math.isfinite(item):
            return f"{item} is not a JSON number"
        elif isinstance(item, str) and not item.isascii() and item.encode(errors="replace").decode() != item:
            return "they hold text that is not valid Unicode"
    return None
