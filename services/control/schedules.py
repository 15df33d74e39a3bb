"""Answers the commands about schedules, and starts their runs.

Every control tries at each time, and the guard on the append picks one. A run is claimed in the schedules' log before
its task is made, so whichever control is left can finish what another began.
"""

import logging
import math
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from zoneinfo import ZoneInfo

import msgspec

from deadreckon.bus.roster import BEAT_SECONDS, Roster
from deadreckon.concurrency.backoff import Backoff
from deadreckon.config import zones
from deadreckon.errors import DeadreckonError, Refused, Unauthenticated
from deadreckon.log import catalog
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import commands, schedules, status
from deadreckon.projections.state.schedules import Claim, Schedule, Schedules
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import notifications
from deadreckon.projections.views import schedules as views
from deadreckon.projections.views.inbox import Item
from deadreckon.runtime.context import Context
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import events as ev
from deadreckon.schemas import subjects
from deadreckon.schemas.schedules import ScheduleSummary
from deadreckon.schemas.signals import Notice
from deadreckon.schemas.values import Status
from deadreckon.services.control.auth.admission import Sender, sees_all
from deadreckon.services.control.auth.tokens import Tokens
from deadreckon.services.control.program_checks import check_program
from deadreckon.services.control.store.keys import Keys

logger = logging.getLogger(__name__)

ACTOR = "control"
# Sleeps stand still while a laptop's lid is shut; the time of day does not.
_LONGEST_SLEEP_SECONDS = 60.0
_EVENTS_A_SAVED_FOLD = 1000


def _book(log: Task) -> Schedules:
    return log.schedules or Schedules()


class Scheduler:
    def __init__(self, context: Context, roster: Roster, tokens: Tokens, keys: Keys) -> None:
        self._context, self._log, self._now = context, context.log, context.machine.now
        self._roster, self._tokens, self._keys = roster, tokens, keys
        self._complained: dict[str, str] = {}
        self._saved_n = 0

    async def run(self) -> None:
        backoff = Backoff(0.5, 60.0)
        while True:
            try:
                async with self._log.open_schedules() as log:
                    while True:
                        seq, wake_at = log.state.chain.seq, await self._bring_up_to_date(log)
                        self._save_fold(log.state)
                        await log.changed(seq, min(max(0.0, wake_at - self._now()), _LONGEST_SLEEP_SECONDS))
            except DeadreckonError as error:
                logger.warning("no schedule can fire just now: %s", error)
                await backoff.sleep()

    async def _bring_up_to_date(self, log: TaskLog) -> float:
        """Returns when there is more to do."""
        if not log.state.readable:
            return math.inf
        times = [math.inf]
        for run, claim in list(_book(log.state).claims.items()):
            times.append(await self._apart(claim.occasion.schedule, self._submit(log, run, claim)))
        for name in list(_book(log.state).by_name):
            times.append(await self._apart(name, self._attend(log, name)))
        return min(times)

    async def _apart(self, name: str, work: Awaitable[float | None]) -> float:
        """One schedule's trouble must not stop the others."""
        try:
            return await work or math.inf
        except Exception as error:
            await self._complain(name, str(error), None if isinstance(error, DeadreckonError | OSError) else error)
            return self._now() + BEAT_SECONDS

    async def _complain(self, name: str, text: str, unexpected: Exception | None = None) -> None:
        """Once, of what has no event to announce it."""
        if self._complained.get(name) != text:
            self._complained[name] = text
            logger.warning("the schedule %s: %s", name, text, exc_info=unexpected)
            notice = Notice(1, "schedule", subjects.SCHEDULES, 0, ACTOR, f"{name}: {text}")
            await self._context.bus.publish(subjects.notice(notice.kind, notice.task), msgspec.json.encode(notice))

    async def _attend(self, log: TaskLog, name: str) -> float | None:
        book = _book(log.state)
        if (schedule := book.by_name.get(name)) is None or schedule.doubted_at is not None:
            return None
        due = schedules.next_time(schedule, ZoneInfo(schedule.plan.zone))
        if due is None or due > self._now():
            return due
        if schedule.last is not None and schedule.last.run in book.claims:
            return self._now() + BEAT_SECONDS
        seen = msgspec.structs.replace(schedule)
        around = self._surroundings(seen, await self._last_statuses([seen]))
        body = await self._context.machine.in_thread(partial(schedules.tick, seen, book.restored_at, around))
        if body is None:
            if not around.is_served and self._roster.is_complete:
                await self._complain(name, views.unserved(seen, around.now, due).text)
            return self._now() + BEAT_SECONDS
        await log.append(
            ACTOR, lambda state: body if state.readable and _book(state).by_name.get(name) == seen else None
        )
        if isinstance(body, ev.ScheduleFired) and (claim := _book(log.state).claims.get(body.run)) is not None:
            await self._submit(log, body.run, claim)
        self._complained.pop(name, None)
        return self._now()

    async def _submit(self, log: TaskLog, run: str, claim: Claim) -> None:
        async with self._log.open(run, must_exist=False) as task:
            if not task.state.exists:
                await self._context.machine.in_thread(partial(self._keys.create, run))
                await task.append(
                    claim.owner, lambda state: None if state.exists else schedules.first_event(run, claim)
                )
            body = ev.RunSubmitted(run, id_was_taken=task.state.occasion != claim.occasion)
        await log.append(ACTOR, lambda state: body if state.readable and run in _book(state).claims else None)

    def _save_fold(self, state: Task) -> None:
        """The log only grows, and every control that starts reads it."""
        if self._log.folds is not None and abs(state.chain.n - self._saved_n) >= _EVENTS_A_SAVED_FOLD:
            self._saved_n = state.chain.n
            with suppress(OSError):
                self._log.folds.save(state)

    async def _last_statuses(self, chosen: list[Schedule]) -> dict[str, Status]:
        found: dict[str, Status] = {}

        def note(task: Task) -> None:
            if task.exists:
                found[task.id] = status.standing(task, self._now()).status

        await catalog.fold_each(self._log, iter([each.last.run for each in chosen if each.last]), note)
        return found

    def _surroundings(self, schedule: Schedule, statuses: dict[str, Status]) -> schedules.Surroundings:
        now, setup, lapse = self._now(), schedule.plan.setup, None
        is_served = any(worker.takes(setup.program) for worker in self._roster.members("executor", setup.pool))
        try:
            if schedule.login is not None:
                self._tokens.by_id(schedule.login, now)
        except Unauthenticated:
            lapse = f"the token {schedule.login}, which added it, was revoked or has expired"
        last_status = statuses.get(schedule.last.run) if schedule.last else None
        return schedules.Surroundings(now, ZoneInfo(schedule.plan.zone), is_served, lapse, last_status)

    async def answer(self, caller: Sender, command: cmd.ScheduleCommand) -> cmd.Reply:
        async with self._log.open_schedules() as log:
            if isinstance(command, cmd.ListSchedules):
                chosen = _book(log.state).by_name.values()
                shown = await self._summaries([s for s in chosen if sees_all(caller.roles) or s.owner == caller.actor])
                return cmd.Reply(ok=True, schedules=shown, warning=views.warning(log.state))
            caller.require(command, caller.actor)
            changed = await self._change(caller, command, log)
            after = _book(log.state).by_name.get(command.name)
            shown = await self._summaries([after] if after is not None and after.owner == caller.actor else [])
            return cmd.Reply(ok=True, changed=changed, schedules=shown)

    async def inbox(self) -> dict[str, Item]:
        """By the id of its notification. A problem is a new one once its schedule has had another run."""
        async with self._log.open_schedules() as log:
            book, now = _book(log.state), self._now()
            of_all = views.items((), views.warning(log.state), now)
            found = {notifications.id_of(item.text, log.state.chain.era): item for item in of_all}
            keys = {name: each.key for name, each in book.by_name.items()}
            for each in await self._summaries(list(book.by_name.values())):
                for item in views.items([each], None, now):
                    found[notifications.id_of(keys.get(each.name), each.runs, each.commands)] = item
            return found

    async def _summaries(self, chosen: list[Schedule]) -> tuple[ScheduleSummary, ...]:
        chosen = [msgspec.structs.replace(each) for each in sorted(chosen, key=lambda each: each.name)]
        statuses = await self._last_statuses(chosen)
        return tuple(views.summarize(each, self._surroundings(each, statuses)) for each in chosen)

    async def _change(self, caller: Sender, command: cmd.AddSchedule | cmd.RemoveSchedule, log: TaskLog) -> bool:
        if log.state.chain.foreign is not None:
            raise Refused(views.warning(log.state) or "")
        if isinstance(command, cmd.AddSchedule):
            zone = await self._context.machine.in_thread(partial(zones.checked, command.zone))
            plan = schedules.checked_plan(command, zone, self._now())
            submit = schedules.as_submit(command.name, plan, checked=command.checked)
            await check_program(self._context, self._roster, submit)

        def decide(state: Task) -> ev.Body | None:
            if command.request_id in state.chain.requests:
                return None
            if isinstance(command, cmd.RemoveSchedule):
                only_of = None if "administer" in caller.roles else caller.actor
                return schedules.remove(_book(state), command.name, only_of)
            given = commands.Circumstances(caller.actor, self._now(), self._context.new_key())
            return schedules.add(_book(state), command.name, plan, given, caller.login if command.token else None)

        while (log.state.exists or isinstance(command, cmd.AddSchedule)) and await log.append(
            ACTOR, schedules.make_writable
        ):
            pass
        return await log.append(caller.actor, decide, command.request_id) is not None
