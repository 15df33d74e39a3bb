"""What becomes of a schedule's commands and times. The time, the zone and what control has seen are passed in."""

from datetime import tzinfo
from typing import NamedTuple

import msgspec

from deadreckon.errors import NotFound, Refused, UsageError
from deadreckon.projections.decide import commands, cron, status
from deadreckon.projections.state.schedules import Claim, Schedule, Schedules
from deadreckon.projections.state.task import Task
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.schedules import Occasion, Plan
from deadreckon.schemas.values import OWN_LOOP, Payload, Setup, Status, as_time

# With the time and the digest, an id has 64.
_NAME_CHARS = 38
_CLOCK_STEP_SECONDS = 3600
_OPENING = ev.TaskSubmitted(Payload("The schedules"), digest(b"The schedules"), Setup(OWN_LOOP))


class Surroundings(NamedTuple):
    """What bears on a schedule and is not in its log."""

    now: float
    zone: tzinfo
    is_served: bool
    """Whether a worker is there that would take its run."""
    lapse: str | None = None
    """Why the token that added it no longer counts."""
    last_status: Status | None = None

    @property
    def is_last_going(self) -> bool:
        return self.last_status is not None and self.last_status not in status.FINISHED


def run_id(schedule: Schedule, due: float) -> str:
    """The digest keeps whoever cannot read the schedule from knowing the id in advance."""
    mark = digest(f"{schedule.key} {due:.0f}".encode())[:8]
    return f"{schedule.name[:_NAME_CHARS]}-{as_time(due):%Y%m%dT%H%M%SZ}-{mark}"


def as_submit(task_id: str, plan: Plan, *, checked: bool = False) -> cmd.Submit:
    return cmd.Submit(
        task=task_id, request_id=task_id, prompt=plan.prompt, setup=plan.setup, args=plan.args, checked=checked
    )


def first_event(run: str, claim: Claim) -> ev.TaskSubmitted:
    submitted = commands.submitted(as_submit(run, claim.plan))
    return msgspec.structs.replace(submitted, occasion=claim.occasion)


def checked_plan(command: cmd.AddSchedule, zone: tzinfo, now: float) -> Plan:
    """Refuses now whatever would be refused at each of its times."""
    plan = Plan(cron.checked(command.cron, zone, now), command.zone, command.prompt, command.setup, command.args)
    if plan.setup.pool is None:
        raise UsageError('a schedule has no process of its own. Name a pool in its setup, such as "default".')
    if commands.submitted(as_submit(command.name, plan)).setup != plan.setup:
        raise UsageError("the source holds a login, which a schedule does not keep. Give the workers their own.")
    return plan


def make_writable(log: Task) -> ev.Body | None:
    """What the log needs before a command, if anything. After a loss each schedule stays in doubt by itself."""
    if not log.exists:
        return _OPENING
    if log.chain.strays:
        return ev.ChainRepaired("the schedules were changed")
    if not log.prompt_hash:
        return _OPENING
    return None if log.chain.hold is None else ev.HoldReleased("the schedules were changed")


def is_ahead_of_clock(schedule: Schedule, now: float) -> bool:
    return schedule.after > now + _CLOCK_STEP_SECONDS


def add(book: Schedules, name: str, plan: Plan, given: commands.Circumstances, login: str | None) -> ev.Body | None:
    """None if it is there already, just so."""
    now, old = given.now, book.by_name.get(name)
    if old is None and len(book.by_name) >= limits.SCHEDULES:
        raise Refused(f"there are {limits.SCHEDULES} schedules, which is the limit. Remove one first.")
    if old is not None and old.owner != given.actor:
        raise Refused(f"the schedule {name} is not {given.actor}'s. Choose another name, or have it removed.")
    if old is not None and old.doubted_at is None and not is_ahead_of_clock(old, now):
        if (old.plan, old.login) == (plan, login):
            return None
        if (old.plan.cron, old.plan.zone) == (plan.cron, plan.zone):  # a time that is due stays so
            return ev.ScheduleAdded(name, plan, old.key, as_time(old.after), login)
    # Or a clock that is a little behind would bring back a time that has had its run.
    after = book.latest if now < book.latest <= now + _CLOCK_STEP_SECONDS else now
    return ev.ScheduleAdded(name, plan, given.new_key, as_time(after), login)


def remove(book: Schedules, name: str, only_of: str | None) -> ev.ScheduleRemoved:
    if name not in book.by_name or only_of not in (None, book.by_name[name].owner):
        raise NotFound(f"there is no schedule {name}. See which there are with: deadreckon schedule list")
    return ev.ScheduleRemoved(name)


def next_time(schedule: Schedule, zone: tzinfo) -> float | None:
    return cron.next_time(schedule.plan.cron, zone, schedule.after)


def tick(schedule: Schedule, restored_at: float, around: Surroundings) -> ev.ScheduleFired | ev.ScheduleSkipped | None:
    """For the latest time that has come. With no worker it waits, so that no stale run is left in the pool's queue."""
    if schedule.doubted_at is not None or not (around.is_served or around.lapse):
        return None
    if (found := cron.latest_due(schedule.plan.cron, around.zone, schedule.after, around.now)) is None:
        return None
    due, missed = found
    occasion = Occasion(schedule.name, as_time(due), missed)
    if around.lapse is not None:
        return ev.ScheduleSkipped(occasion, around.lapse)
    if due <= restored_at:
        return ev.ScheduleSkipped(occasion, "this log is a copy, and its original may have had that run")
    if around.is_last_going and schedule.last is not None:
        return ev.ScheduleSkipped(occasion, f"its last run, {schedule.last.run}, has not ended")
    return ev.ScheduleFired(occasion, run_id(schedule, due))
