"""Shows a task as it runs."""

import msgspec
from anyio.abc import TaskStatus

from deadreckon.cli import views
from deadreckon.cli.terminal import inform
from deadreckon.client.workers import Workers
from deadreckon.concurrency.groups import background_tasks
from deadreckon.projections.views import timeline
from deadreckon.projections.views.map_progress import MapProgress
from deadreckon.schemas import events as ev
from deadreckon.schemas import subjects
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.signals import Live
from deadreckon.schemas.wording import escaped_line

_QUIET = (
    ev.LeaseAcquired,
    ev.LeaseReleased,
    ev.ToolsLoaded,
    ev.PolicyLoaded,
    ev.RecoveryFinished,
    ev.PhasesRecorded,
    ev.TaskResumed,
    ev.WorkerEnded,
    ev.RequestIntended,
    ev.FilesCommitted,
    # These end the run, and are printed as its result.
    ev.ExchangeClosed,
    ev.TaskFailed,
    ev.WorkspaceQuestioned,
    ev.ModelReplied,
    # The agent says these live.
    ev.ModelUnavailable,
    ev.ReplyDiscarded,
)


class Progress:
    def __init__(self, workers: Workers) -> None:
        self._workers, self._task = workers, workers.task
        self._snapshot, self._mid_line, self._streamed_turn = self._task.state.files.snapshot, False, 0
        self._maps, self._children = MapProgress(), dict[str, tuple[str, str]]()

    def _end_line(self) -> None:
        if self._mid_line:
            inform("")
        self._mid_line = False

    def _say(self, line: str) -> None:
        self._end_line()
        inform(line)

    def _count_items(self, now: float | None = None) -> None:
        for line in self._maps.counts(now):
            self._say(f"     {escaped_line(line)}")

    def _is_old_news(self, body: ev.Body | None) -> bool:
        """A parent also hears when only a child's counts have changed."""
        if not isinstance(body, ev.ChildChanged):
            return False
        before, self._children[body.child] = self._children.get(body.child), (body.status, body.reason)
        return before == self._children[body.child]

    def _on_event(self, event: Event) -> None:
        if self._is_old_news(event.body):
            return
        is_aside = isinstance(event.body, _QUIET) or self._maps.is_item(self._task.state, event)
        self._count_items(event.at if is_aside else None)
        if timeline.is_cut_off(self._task.state, event.body):
            if isinstance(event.body, ev.OperationFailed):
                self._say(views.event_line(self._task.state, event, "cut off"))
        elif not isinstance(event.body, _QUIET) and self._maps.take(self._task.state, event):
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
        async with self._workers.context.bus.subscribe(subjects.live(self._task.state.id)) as messages:
            task_status.started()
            async for message in messages:
                try:
                    live = msgspec.json.decode(message.data, type=Live)
                except msgspec.DecodeError:
                    continue
                if live.kind != "text":
                    self._say(f"     {live.text}")
                    continue
                if live.turn != self._streamed_turn:
                    self._end_line()
                inform(live.text, end="")
                self._mid_line, self._streamed_turn = not live.text.endswith("\n"), live.turn

    async def show(self) -> int:
        """Starts the workers, and returns once the task rests. Gives the last turn whose text was shown as it came."""
        self._task.on_event.append(self._on_event)
        try:
            async with background_tasks() as group:
                await group.start(self._show_live)
                await self._workers.start()
                await self._workers.until_rest(lambda text: self._say(f"     {text}"))
        finally:
            self._task.on_event.remove(self._on_event)
            self._count_items()
            self._end_line()
        return self._streamed_turn
