"""A schedule on the wire: what it is to start, and how it stands."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from deadreckon.schemas import limits
from deadreckon.schemas.values import Setup, Status, Value

Cron = Annotated[str, Meta(max_length=limits.CRON_CHARS)]
Moment = Annotated[datetime, Meta(tz=True)]


class Plan(Value, frozen=True):
    """When to submit what."""

    cron: Cron
    zone: str
    prompt: str
    setup: Setup
    args: dict[str, Any] = msgspec.field(default_factory=dict)


class Occasion(Value, frozen=True):
    """One of a schedule's times."""

    schedule: str
    due: Moment
    missed: int = 0
    """How many earlier times passed with nothing there to start a run."""


class ScheduleSummary(Value, frozen=True, kw_only=True, omit_defaults=False):
    name: str
    owner: str
    cron: str
    zone: str
    pool: str
    prompt: str
    """Its beginning."""
    live: bool
    """Whether anything is there to start a run at the next time."""
    next: datetime | None
    """In its zone. It lies in the past while a time waits for a worker."""
    last_time: datetime | None
    """When its last run was due."""
    last_run: str | None
    last_status: Status | None
    runs: int
    missed: int
    skipped: int
    problem: str | None
    """What keeps it from running."""
    commands: tuple[str, ...]
    """What mends that."""
    stuck_since: datetime | None
    """When it began to lose times to that problem. From then on it is in the inbox."""
