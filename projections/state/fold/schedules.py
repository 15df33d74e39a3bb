"""The part of the fold that keeps schedules."""

from deadreckon.projections.state.schedules import Claim, Schedule, Schedules
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

Events = (
    ev.ScheduleAdded
    | ev.ScheduleRemoved
    | ev.ScheduleFired
    | ev.ScheduleSkipped
    | ev.RunSubmitted
    | ev.SchedulesRestored
)


def evolve(task: Task, body: Events, event: Event) -> None:
    book = task.schedules = task.schedules or Schedules()
    match body:
        case ev.ScheduleAdded():
            _add(book, body, event.envelope.actor)
        case ev.ScheduleRemoved():
            book.by_name.pop(body.name, None)
        case ev.ScheduleFired() | ev.ScheduleSkipped():
            _take_time(book, body)
        case ev.RunSubmitted():
            _settle(book, body)
        case ev.SchedulesRestored():
            book.restored_at = event.at
            book.claims.clear()


def doubt(book: Schedules, at: float) -> None:
    """The log has lost events."""
    book.claims.clear()
    for schedule in book.by_name.values():
        schedule.doubted_at = at


def _add(book: Schedules, body: ev.ScheduleAdded, owner: str) -> None:
    new = Schedule(body.name, owner, body.plan, body.key, body.login, body.after.timestamp())
    if (old := book.by_name.get(body.name)) is not None:
        new.last, new.runs, new.missed, new.skipped = old.last, old.runs, old.missed, old.skipped
    book.by_name[body.name] = new


def _take_time(book: Schedules, body: ev.ScheduleFired | ev.ScheduleSkipped) -> None:
    if (schedule := book.by_name.get(body.occasion.schedule)) is None:
        return
    book.latest = schedule.after = body.occasion.due.timestamp()
    schedule.missed += body.occasion.missed
    if isinstance(body, ev.ScheduleFired):
        schedule.last, schedule.taken_id, schedule.skips_in_a_row = body, None, 0
        schedule.runs += 1
        book.claims[body.run] = Claim(body.occasion, schedule.owner, schedule.plan)
    else:
        schedule.skipping_since = schedule.skipping_since if schedule.skips_in_a_row else schedule.after
        schedule.skipped += 1
        schedule.skips_in_a_row += 1


def _settle(book: Schedules, body: ev.RunSubmitted) -> None:
    claim = book.claims.pop(body.run, None)
    if body.id_was_taken and claim is not None and (schedule := book.by_name.get(claim.occasion.schedule)):
        schedule.last, schedule.taken_id = None, body.run
        schedule.runs -= 1
        schedule.skipped += 1
