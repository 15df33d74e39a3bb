"""How a schedule stands, and what a person can do about one that starts no runs."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from deadreckon.projections.decide import schedules
from deadreckon.projections.state.schedules import Schedule
from deadreckon.projections.state.task import Task
from deadreckon.projections.views.inbox import Item
from deadreckon.schemas.schedules import ScheduleSummary
from deadreckon.schemas.values import shorten
from deadreckon.schemas.wording import counted

_PROMPT_CHARS = 120
_TOOLS = " --tools FILE"
COLUMNS = "NAME", "CRON", "ZONE", "NEXT", "LAST RUN", "STATUS", "MISSED", "SKIPPED"


class Problem(NamedTuple):
    text: str
    commands: tuple[str, ...]
    since: float | None
    """None while it has cost no run."""
    is_live: bool = False


def unserved(schedule: Schedule, now: float, due: float | None) -> Problem:
    setup = schedule.plan.setup
    pool = "" if setup.pool == "default" else f" --pool {setup.pool}"
    what = f"the program {setup.program}" if setup.program else "our agent"
    command = f"deadreckon up{_TOOLS if setup.program else ''}{pool}"
    text = f"no worker of the pool {setup.pool} serves {what}, so nothing fires it"
    return Problem(text, (command,), due if due is not None and due <= now else None)


def _problem(schedule: Schedule, around: schedules.Surroundings, due: float | None) -> Problem | None:
    again = f"deadreckon schedule add {schedule.name} ...", f"deadreckon schedule remove {schedule.name}"
    if schedule.doubted_at is not None:
        text = "the log lost events that may have changed it, so it fires no more until it is added again"
        return Problem(text, again, schedule.doubted_at)
    if around.lapse is not None:
        since = schedule.skipping_since if schedule.skips_in_a_row else around.now
        return Problem(f"{around.lapse}, so it fires no more until it is added again", again, since)
    if schedules.is_ahead_of_clock(schedule, around.now):
        text = "a clock was wrong: it has got further than the time of day. To go on from now, add it again"
        return Problem(text, again, around.now)
    if not around.is_served:
        return unserved(schedule, around.now, due)
    if schedule.taken_id is not None:
        text = f"its latest run did not start, since another task had taken the id {schedule.taken_id}"
        return Problem(text, (f"deadreckon show {schedule.taken_id}",), schedule.after, is_live=True)
    if schedule.skips_in_a_row and schedule.last is not None and around.is_last_going:
        run, times = schedule.last.run, counted(schedule.skips_in_a_row, "time")
        text = f"it has skipped {times}, and starts no run until {run} has ended"
        return Problem(text, (f"deadreckon show {run}", f"deadreckon stop {run}"), schedule.skipping_since, True)
    return None


def summarize(schedule: Schedule, around: schedules.Surroundings) -> ScheduleSummary:
    def local(at: float | None) -> datetime | None:
        return None if at is None else datetime.fromtimestamp(at, around.zone)

    plan, last, due = schedule.plan, schedule.last, schedules.next_time(schedule, around.zone)
    problem = _problem(schedule, around, due)
    return ScheduleSummary(
        name=schedule.name,
        owner=schedule.owner,
        cron=plan.cron,
        zone=plan.zone,
        pool=plan.setup.pool or "",
        prompt=shorten(plan.prompt, _PROMPT_CHARS),
        live=problem is None or problem.is_live,
        next=local(due if schedule.doubted_at is None and around.lapse is None else None),
        last_time=local(last.occasion.due.timestamp() if last else None),
        last_run=last.run if last else None,
        last_status=around.last_status,
        runs=schedule.runs,
        missed=schedule.missed,
        skipped=schedule.skipped,
        problem=problem.text if problem else None,
        commands=problem.commands if problem else (),
        stuck_since=local(problem.since if problem else None),
    )


def _next(each: ScheduleSummary) -> str:
    return f"{each.next:%Y-%m-%d %H:%M:%S}" if each.live and each.next else "NOT LIVE"


def row(each: ScheduleSummary) -> tuple[object, ...]:
    return each.name, each.cron, each.zone, _next(each), each.last_run, each.last_status, each.missed, each.skipped


def outlook(each: ScheduleSummary) -> str:
    return f"{each.name}: next at {_next(each)} in {each.zone}" if each.live else f"{each.name}: {_next(each)}"


def trouble(each: ScheduleSummary, tools: str = "") -> str:
    """`tools` has the flags that its workers need, if those are known."""
    needs_them = tools and each.commands[0].startswith("deadreckon up")
    commands = [each.commands[0].replace(_TOOLS, "") + tools] if needs_them else each.commands
    return "\n  ".join([f"{each.name}: {each.problem}:", *commands])


def warning(log: Task) -> str | None:
    """About the schedules as a whole."""
    if log.chain.foreign is not None:
        return "a later release has written to the schedules, so this control fires none. Upgrade it."
    if log.chain.strays or log.chain.hold is not None:
        return "the log of the schedules has lost events, so none fires, and some may be gone. Add each one again."
    return None


def _item(subject: str, age: float, text: str, commands: Sequence[str]) -> Item:
    age = round(max(0.0, age), 1)
    return Item(task=subject, kind="schedule", age_seconds=age, text=text, evidence=[], commands=[*commands])


def items(summaries: Sequence[ScheduleSummary], of_all: str | None, now: float) -> Iterator[Item]:
    """For the inbox. No id has a space, so none is mistaken for a task's."""
    if of_all is not None:
        yield _item("all schedules", 0.0, of_all, ["deadreckon schedule list"])
    for each in summaries:
        if each.problem is not None and each.stuck_since is not None:
            yield _item(f"schedule {each.name}", now - each.stuck_since.timestamp(), each.problem, each.commands)
