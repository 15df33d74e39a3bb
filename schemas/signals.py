"""Messages that are published and not stored. A subscriber may miss one; the log has the truth."""

from typing import Literal

from deadreckon.schemas.values import Value


class Notice(Value, frozen=True):
    """On `deadreckon.notice.<kind>.<task>`."""

    v: int
    kind: str
    task: str
    n: int
    actor: str
    text: str
    op: str | None = None


class Live(Value, frozen=True):
    """On `deadreckon.live.<task>`: part of a reply that is not yet recorded, or progress on long work."""

    v: int
    kind: Literal["text", "retry", "progress"]
    text: str
    turn: int = 0
    name: str | None = None
    """From a program: the name under which it will record the whole."""
