"""The schedules, as their one log has them."""

from msgspec import Struct, field

from deadreckon.schemas import events as ev
from deadreckon.schemas.schedules import Occasion, Plan


class Schedule(Struct):
    name: str
    owner: str
    plan: Plan
    key: str
    login: str | None
    after: float
    """Its times up to this one are dealt with."""
    last: ev.ScheduleFired | None = None
    runs: int = 0
    missed: int = 0
    skipped: int = 0
    skips_in_a_row: int = 0
    skipping_since: float = 0.0
    taken_id: str | None = None
    """Of its latest run, if another's task had that id."""
    doubted_at: float | None = None
    """When the log was found to have lost events, which may have removed or changed it."""


class Claim(Struct, frozen=True):
    """A run that is decided, and may have no task yet."""

    occasion: Occasion
    owner: str
    plan: Plan


class Schedules(Struct):
    by_name: dict[str, Schedule] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    """By the run's id."""
    latest: float = 0.0
    """The time that was last dealt with, of any schedule."""
    restored_at: float = 0.0
    """Until then the original of this log may have started runs."""
