"""A schedule in a simulated run: the person who keeps it, and the checks of its runs."""

import random
from collections.abc import Callable
from contextlib import suppress

from deadreckon.client.control import ControlClient
from deadreckon.errors import DeadreckonError
from deadreckon.projections.state.task import Task
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import events as ev
from deadreckon.schemas import subjects
from deadreckon.schemas.values import OWN_LOOP, Setup
from deadreckon.testing.simulator.deployment import POOL
from deadreckon.testing.simulator.oracle import Oracle
from deadreckon.testing.simulator.registered.plans import SCHEDULED, Act, Plan, name_of_run

_NAME, _CRON = "tick", "*/3 * * * * *"


class Timetable:
    def __init__(self, oracle: Oracle, plans: dict[str, Plan], chance: random.Random, now: Callable[[], float]) -> None:
        """`now` is the latest time that control's clock can have shown."""
        self._oracle, self._plans, self._chance, self._now = oracle, plans, chance, now
        self._runs: dict[str, str] = {}
        self._known_runs: set[str] = set()
        """Those that the schedule has fired since its log was last cut."""
        self._runs_at_healing: int | None = None
        self._is_removed = False
        oracle.on_event.insert(0, self._on_event)

    def _on_event(self, task: Task, body: ev.Body | None) -> None:
        breach = self._oracle.breach
        if isinstance(body, ev.ScheduleFired):
            if body.occasion.due.timestamp() > self._now():
                breach("NEVER-EARLY", f"{body.run} was started before its time")
            known = (run for run in self._runs.values() if run in self._known_runs)
            if going := [run for run in known if not self._has_ended(self._oracle.tasks[run])]:
                breach("ONE-RUN", f"{body.run} was started while {going[0]} had not ended")
            self._known_runs.add(body.run)
        elif isinstance(body, ev.TaskHeld) and task.id == subjects.SCHEDULES:
            self._known_runs.clear()
        elif isinstance(body, ev.TaskSubmitted) and body.occasion is not None:
            name = name_of_run(body.occasion)
            if self._runs.setdefault(name, task.id) != task.id:
                breach("ONE-RUN", f"{task.id} and {self._runs[name]} are for the same time")
            sleep = Act("sleep", f"{name}.0", seconds=self._chance.choice((0.3, 0.3, 4.0)))
            call = Act("call", f"{name}.1", self._chance.choice(("keyed", "bare")))
            self._plans.setdefault(name, Plan(name, SCHEDULED, False, acts=[sleep, call]))

    def _has_ended(self, run: Task) -> bool:
        return run.life.is_over or bool(run.chain.era)  # a cut may take back its end

    async def add(self, client: ControlClient) -> None:
        with suppress(DeadreckonError):
            setup = Setup(OWN_LOOP, program=SCHEDULED, pool=POOL)
            await client.send(cmd.AddSchedule, name=_NAME, cron=_CRON, prompt="go", setup=setup)

    async def see_out(self, client: ControlClient) -> bool:
        """Once faults have ended, it must start one more run, and is then removed. True when it is done with."""
        log = self._oracle.tasks.get(subjects.SCHEDULES)
        book = log.schedules if log else None
        if self._runs_at_healing is None:
            self._runs_at_healing = len(self._runs)
        if self._is_removed:
            return book is not None and not book.claims
        if book is None or _NAME not in book.by_name or book.by_name[_NAME].doubted_at is not None:
            await self.add(client)
        elif len(self._runs) > self._runs_at_healing:
            with suppress(DeadreckonError):
                await client.send(cmd.RemoveSchedule, name=_NAME)
                self._is_removed = True
        return False
