"""The body of a webhook, in the form that Standard Webhooks proposes."""

from datetime import datetime

from deadreckon.schemas.values import Value


class Matter(Value, frozen=True, kw_only=True, omit_defaults=False):
    id: str
    """The same in the first notification and in its reminders."""
    kind: str
    """As in the inbox, or `backlog`."""
    task: str | None = None
    op: str | None = None
    tool: str | None = None
    args: object = None
    """Null if they are too large. `text` has their beginning."""
    text: str
    evidence: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    hint: str | None = None
    reminder: int = 0


class Notification(Value, frozen=True):
    type: str
    timestamp: datetime
    data: Matter
