"""What the page may ask, and what it may send."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
import msgspec
from starlette.requests import Request

from deadreckon.client import schedules
from deadreckon.client.control import ControlClient
from deadreckon.concurrency.groups import background_tasks
from deadreckon.console import actions, charts, paging, task_page
from deadreckon.console.person import Person
from deadreckon.console.stuck_schedules import StuckSchedules
from deadreckon.console.task_list import TaskList, TaskRow
from deadreckon.console.timeline import RecoveryMarks, Timelines
from deadreckon.errors import NotFound, Unavailable, UsageError
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import summary
from deadreckon.runtime import descendants
from deadreckon.schemas import commands, limits, work

_POLL_SECONDS = 5.0
_ANSWER_SECONDS = 90.0
_REPORT_SECONDS = 30.0

_GROUPS: dict[str, Callable[[TaskRow], bool]] = {
    "all": lambda row: True,
    "active": lambda row: row.status in ("running", "waiting") or bool(row.running),
    "attention": lambda row: row.needs_person or row.status in ("completed_with_doubts", "failed"),
    "finished": lambda row: row.status in status.FINISHED,
}


def _rank(row: TaskRow) -> tuple[bool, bool, float, str]:
    """The highest is shown first. A live task ranks by its start, so that rows do not trade places with each event."""
    active = _GROUPS["active"](row)
    return row.needs_person, active, row.created if active else row.updated, row.id


def _number(query: Mapping[str, str], name: str) -> int | None:
    if (text := query.get(name)) is None:
        return None
    if not text.isdecimal() or len(text) > 16:
        raise UsageError(f"{name} must be a whole number, not {text[:40]!r}")
    return int(text)


class ConsoleApi:
    def __init__(self, client: ControlClient) -> None:
        self._client, self._log, self._now = client, client.context.log, client.context.machine.now
        self.task_list, self._timelines = TaskList(client), Timelines(client.context.log)
        self._stuck, self._recoveries = StuckSchedules(client), RecoveryMarks(client)
        self._person = Person(can_host=not client.context.settings.is_outside_client)
        self._last_report: dict[str, Any] = {}
        self._report_of, self._report_until = ("", 0), 0.0

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        async with self.task_list.watching(), background_tasks() as group:
            group.start_soon(self._stuck.keep_current)
            yield

    async def answer(self, request: Request) -> object:
        with anyio.move_on_after(_ANSWER_SECONDS):
            match request.method, request.scope["path"].split("/")[2:]:
                case "POST", ["tasks", task_id, name] if name in actions.KINDS:
                    return await self._act(task_id, actions.decode(name, await request.body()))
                case "POST", ["schedules", name, "remove"]:
                    await schedules.remove(self._client, name)
                    await self._stuck.read()
                    return {"changed": True, "remarks": []}
                case "GET", path:
                    if (trouble := self._log.trouble) is not None:
                        raise Unavailable(str(trouble.error))
                    await self._person.identify(self._client)
                    return await self._read(path, request.query_params)
            raise NotFound(f"the console has no {request.method} {request.scope['path']}")
        raise Unavailable(f"there was no answer in {_ANSWER_SECONDS:.0f} s. Check with: deadreckon doctor")

    async def _act(self, task_id: str, action: actions.Action) -> dict[str, Any]:
        await self._client.task(task_id)  # an attempt whose worker is dead must be unknown before it can be resolved
        remarks: list[str] = []
        changed = await action.carry_out(ControlClient(self._client.context, remarks.append), task_id)
        self.task_list.unread.add(task_id)
        async with self._log.open(task_id) as live:
            resume = task_page.resume_command(live.state, self._now()) if action.LEAVES_WORK else None
        return {"changed": changed, "remarks": remarks, "resume": resume}

    async def _read(self, path: list[str], query: Mapping[str, str]) -> object:
        match path:
            case ["changes"]:
                return {"position": await self.task_list.changed(_number(query, "seen"), _POLL_SECONDS)}
            case ["status"]:
                return await self._status()
            case ["tasks"]:
                return await self._tasks(query)
            case ["inbox"]:
                return await self._inbox()
            case ["schedules"]:
                return await self._schedules()
            case ["charts"]:
                return await charts.figures(self._client, query.get("span", "day"))
            case ["tasks", task_id, *part]:
                async with self._log.open(task_id) as live:
                    return await self._about(live.state, part, query)
        raise NotFound(f"the console has no /api/{'/'.join(path)}")

    async def _status(self) -> dict[str, Any]:
        await self.task_list.catch_up()
        sender, has_token = self._person.sender, bool(self._client.context.settings.token)
        return {
            "actor": sender and sender.actor,
            "roles": sender.roles if sender and has_token else None,
            "may_query": self._person.may(work.Query),
            "inbox": len(self.task_list.inbox(self._now())) + len(self._stuck.items),
            "unread": len(self.task_list.unread),
        }

    async def _inbox(self) -> dict[str, Any]:
        await self.task_list.catch_up()
        items = self.task_list.inbox(now := self._now())
        cards = [task_page.inbox_card(task, item, now, self._person) for task, item in items[: limits.CONSOLE_ROWS]]
        # Last, so that one that comes or goes moves no form.
        cards += [msgspec.structs.asdict(item) | {"owner": item.task} for item in self._stuck.items]
        total = len(items) + len(self._stuck.items)
        return {"rows": cards, "total": total, "unread": len(self.task_list.unread)}

    async def _schedules(self) -> dict[str, Any]:
        remarks: list[str] = []
        rows = await schedules.listing(ControlClient(self._client.context, remarks.append))
        removable = [each.name for each in rows if self._person.may(commands.RemoveSchedule, each.owner)]
        return {"rows": rows, "removable": removable, "remarks": remarks}

    async def _tasks(self, query: Mapping[str, str]) -> dict[str, Any]:
        if (group := _GROUPS.get(query.get("group", "all"))) is None:
            raise UsageError(f"there is no such group. Choose one of: {', '.join(_GROUPS)}.")
        await self.task_list.catch_up()
        rows = self.task_list.rows(query.get("find", ""))
        counts = {name: sum(map(belongs, rows)) for name, belongs in _GROUPS.items()}
        return paging.page(sorted(filter(group, rows), key=_rank), _number(query, "end")) | {"counts": counts}

    async def _about(self, task: Task, part: list[str], query: Mapping[str, str]) -> object:
        end = _number(query, "end")
        match part:
            case []:
                below = await descendants.of(self._log, task, summary.may_need_person)
                return task_page.head(task, self._now(), below, self._person)
            case ["timeline"]:
                lines = await self._timelines.lines(task)
                if self._person.may(work.Query):
                    await self._recoveries.mark(task.id, lines)
                return paging.page([line for line in lines if line.mark] if "marked" in query else lines, end)
            case ["event"]:
                return await self._timelines.event(task, _number(query, "seq") or 0)
            case ["transcript"]:
                return task_page.transcript(task, end)
            case ["ledger"]:
                return task_page.ledger(task, end, self._person)
            case ["files"]:
                return task_page.steps(task, await self._timelines.lines(task), end)
            case ["report"]:
                return await self._report(task)
            case ["changes"]:
                n, start = _number(query, "n") or 0, _number(query, "start") or 0
                return await task_page.changes(self._client, task, n, start)
        raise NotFound(f"a task has no {'/'.join(part)}")

    async def _report(self, task: Task) -> object:
        """A report reads all of its task's events, so the last one stands for a while, unless that task moves."""
        if (key := (task.id, task.chain.seq)) != self._report_of or self._now() > self._report_until:
            self._last_report = await task_page.report(self._client, task)
            self._report_of, self._report_until = key, self._now() + _REPORT_SECONDS
        return self._last_report
