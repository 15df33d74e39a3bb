"""Shows a task as it runs, and knows when there is nothing left to wait for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from anyio.abc import TaskStatus

from deadreckon.cli import views
from deadreckon.cli.terminal import inform
from deadreckon.concurrency.groups import background_tasks
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import reconciliation, status
from deadreckon.projections.decide.status import Standing
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import subjects
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.signals import Live
from deadreckon.schemas.wording import duration

_STORE_SECONDS = 10.0
_COUNTDOWN_SECONDS = 10.0
# Even with --wait 0, a worker that is there gets this long to take the task.
_HANDOVER_SECONDS = 3.0
_QUIET = (
    ev.LeaseAcquired,
    ev.LeaseReleased,
    ev.ToolsLoaded,
    ev.PolicyLoaded,
    ev.RecoveryFinished,
    ev.PhasesRecorded,
    ev.TaskResumed,
    ev.WorkerEnded,
    # These end the run, and are printed as its result.
    ev.ExchangeClosed,
    ev.TaskFailed,
    ev.WorkspaceQuestioned,
    ev.ModelReplied,
    # The agent says these live.
    ev.ModelUnavailable,
    ev.ReplyDiscarded,
)


class Follower:
    def __init__(self, context: Context, task: TaskLog) -> None:
        self._context, self._task = context, task
        self._mid_line = False
        self._snapshot = task.state.files.snapshot
        self.streamed_turn = 0

    @property
    def task(self) -> Task:
        return self._task.state

    def _end_line(self) -> None:
        if self._mid_line:
            inform("")
        self._mid_line = False

    def _say(self, line: str) -> None:
        self._end_line()
        inform(line)

    def _on_event(self, event: Event) -> None:
        if not isinstance(event.body, _QUIET):
            self._say(views.event_line(self._task.state, event))
        snapshot, before = getattr(event.body, "snapshot", None), self._snapshot
        if snapshot is None or snapshot.git_only or isinstance(event.body, ev.WorkspaceSaved):
            return
        for line in sorted(set(snapshot.skipped) - set(before.skipped if before else ())):
            self._say(f"     not in the snapshot: {line}")
        if before is not None and snapshot.entries < before.entries // 2:
            command = f"deadreckon restore {self._task.state.id} --at {event.envelope.n - 1} --to DIR"
            self._say(f"     {before.entries} entries shrank to {snapshot.entries}. To get them back: {command}")
        self._snapshot = snapshot

    async def _show_live(self, *, task_status: TaskStatus[None]) -> None:
        async with self._context.bus.subscribe(subjects.live(self._task.state.id)) as messages:
            task_status.started()
            async for message in messages:
                try:
                    live = msgspec.json.decode(message.data, type=Live)
                except msgspec.DecodeError:
                    continue
                if live.kind != "text":
                    self._say(f"     {live.text}")
                    continue
                if live.turn != self.streamed_turn:
                    self._end_line()
                inform(live.text, end="")
                self._mid_line, self.streamed_turn = not live.text.endswith("\n"), live.turn

    @asynccontextmanager
    async def showing(self) -> AsyncIterator[None]:
        self._task.on_event.append(self._on_event)
        try:
            async with background_tasks() as group:
                await group.start(self._show_live)
                yield
        finally:
            self._task.on_event.remove(self._on_event)
            self._end_line()

    async def until_rest(self, wait: float) -> None:
        """Return when the task has ended or needs a person, or would keep us for more than `wait` seconds."""
        state, since, waiting_for, counted_at = self._task.state, 0.0, None, float("-inf")
        while True:
            seen, now = state.chain.seq, self._context.machine.now()
            standing, busy = status.standing(state, now), status.is_busy(state, now)
            at_rest = standing.status not in ("running", "waiting") or standing.waits_for in (
                "upgrade",
                "message",
                "program",
            )
            if not busy and (
                at_rest or state.life.stage == "paused" or (state.setup.own_loop and not state.setup.tools)
            ):
                return
            if (cause := self._cause(standing, busy, now)) != waiting_for:
                since, waiting_for = now, cause
            limit = min(wait, _STORE_SECONDS) if cause == "store" else max(wait, _HANDOVER_SECONDS)
            if cause == "verdict" and (standing.until or now) > now + wait:
                return
            if cause in ("store", "worker") and now - since > limit:
                return
            overdue = cause == "worker" and now - since > 1
            if (overdue or (standing.until or 0) > now + 1) and now - counted_at >= _COUNTDOWN_SECONDS:
                counted_at = now
                left = duration((standing.until or since + limit) - now)
                self._say(f"     waiting up to {left}: {standing.reason or 'a service has not answered'}")
            await self._task.changed(seen, 0.5, status.may_have_halted)

    def _cause(self, standing: Standing, busy: bool, now: float) -> str | None:
        """What we wait for, if it is not plain work."""
        state = self._task.state
        if state.leases.stall is not None:
            return "store" if state.leases.stall.phase == "store" else "worker"
        if busy and (state.leases.current is None or reconciliation.decide(state, now) is not None):
            return "worker"
        return standing.waits_for
