"""What is known of a command that `wrap` runs: the writes that it may make again, or its agent's conversation."""

from msgspec import Struct, field

from deadreckon.projections.state.operation import Operation
from deadreckon.schemas.values import Blob


class Route(Struct):
    """A method, host and path to which a command that starts anew has written."""

    unmatched: dict[str, Operation] = field(default_factory=dict)
    """In order, the writes whose reply the present run has not had."""
    questions: list[Operation] = field(default_factory=list)
    """The writes that were put to a person, since they fitted none of those."""


class Conversation(Struct):
    session: str
    """The agent's own id for it."""
    files: dict[str, list[Blob]] = field(default_factory=dict)
    """The pieces of each, by its name in the agent's folder of sessions. The first file is the main one."""


class Wrapping(Struct):
    runs: list[Operation] = field(default_factory=list)
    """One for each start of the command."""
    routes: dict[str, Route] = field(default_factory=dict)
    conversation: Conversation | None = None
