"""What a tool promises about an attempt whose outcome is lost."""

from typing import Any, Literal

from deadreckon.schemas.answers import ErrorRule, Sign
from deadreckon.schemas.values import Case as Case
from deadreckon.schemas.values import Count, Seconds, Value
from deadreckon.schemas.values import OnUnknown as OnUnknown

Effect = Literal["none", "workspace", "external"]
Accounted = Literal["all", "network"]
Role = Literal["program", "agent", "receive"]
Route = Literal["compensate", "restore_separately", "send_correction", "rotate_secret"]

# The argument by which a model says that it means a second, identical outside action.
REPEAT_ARGUMENT = "repeat_of"
SLEEP_TOOL = "sleep"
RECEIVE_TOOL = "receive"
DELEGATE_TOOL = "delegate"
WRITE_TOOL = "http.write"
"""Stands in for a tool's name in a command's requests. No tool's name has a dot."""
MAX_SLEEP_SECONDS = 366 * 86_400
# For how long `idempotent` allows a resend. A later one may overwrite what others have done since.
IDEMPOTENT_SECONDS = 3600.0


class Contract(Value, frozen=True):
    effect: Effect = "external"
    key_ttl: Seconds | None = None
    lookup: bool = False
    settle_within: Seconds | None = None
    max_pause: Seconds | None = None
    timeout: Seconds = 300.0
    max_attempts: Count = 5
    approval: bool = False
    on_unknown: OnUnknown = "hold"
    undo: bool = False
    repeatable: bool = False
    """Exempt from the repeat guard, as commands are."""
    declared: bool = True
    """False for a bare @tool, which is external only because it says nothing."""
    accounted: Accounted | None = None
    """For a command: the log has its connections and requests. With "all", nothing else of it is left in doubt."""
    parallel: bool = False
    """A model's calls of such tools may run side by side."""
    role: Role | None = None
    """We carry it out ourselves: it starts a child of that kind, or takes a message."""
    batch: str | None = None
    """The argument that holds a list of items, each of which takes effect by itself."""
    errors: tuple[ErrorRule, ...] = ()
    error_if: Sign | None = None
    """A result that shows this is an error."""
    when: tuple[Case, ...] = ()

    @property
    def starts_child(self) -> bool:
        return self.role in ("program", "agent")

    @property
    def settles_alone(self) -> bool:
        """Whether a lost attempt can be settled with no person."""
        return self.key_ttl is not None or self.settle_within is not None


class Reach(Value, frozen=True):
    """What a tool says about the access that it uses. No recovery depends on it."""

    resource: str | None = None
    revoked_by: str | None = None
    activity_log: str | None = None
    reversible: bool | None = None
    revoke: bool = False
    """The tool has a function that withdraws its access."""
    permits: str | None = None
    """What it may do to the resource."""
    route: Route | None = None
    """How one of its changes is put right, where `reversible` and its undo do not say."""
    served_as: tuple[str, str] | None = None
    """Of an MCP server's tool: the server's name in the settings, and its own name for the tool."""


DECLARABLE = tuple(name for name in Reach.__struct_fields__ if name not in ("revoke", "served_as"))


class ToolDefinition(Value, frozen=True):
    """A tool as the model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]
