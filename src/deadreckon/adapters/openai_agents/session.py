"""The SDK's conversation store, as a journal of changes in the task's log."""

import copy
import uuid
from typing import Any

from agents import SessionABC, SessionSettings, TResponseInputItem
from agents.memory.session_settings import resolve_session_limit

from deadreckon.adapters.ledgered import VERSION, checked_version, ledger_name
from deadreckon.adapters.odd_text import escaped
from deadreckon.adapters.openai_agents.scope import checked_task, current_scope
from deadreckon.client.program.task import Task


class TaskSession(SessionABC):
    """Inside `durable`, a program that runs again reads what it read before, and changes nothing twice."""

    def __init__(self, task: Task, session_id: str = "main", session_settings: SessionSettings | None = None) -> None:
        self._task, self.session_id, self.session_settings = checked_task(task), session_id, session_settings
        self._prefix = f"session/{ledger_name(session_id)}"
        self._changes: dict[str, dict[str, Any]] = {}

    async def _name(self, what: str) -> str | None:
        if (scope := current_scope()) is None:
            return None
        await scope.check_start()
        return scope.numbered(f"turn-{scope.turns}/{self._prefix}/{what}")

    async def _journal(self) -> list[str]:
        return await self._task.names(f"{self._prefix}/")

    async def _items_after(self, journal: list[str]) -> list[TResponseInputItem]:
        items: list[TResponseInputItem] = []
        for name in journal:
            if name not in self._changes:
                self._changes[name] = checked_version(name, await self._task.recall(name))
            match self._changes[name]:
                case {"change": "add", "items": added}:
                    items += added
                case {"change": "pop"}:
                    del items[-1:]
                case {"change": "clear"}:
                    items.clear()
        return copy.deepcopy(items)

    async def _change(self, change: str, **fields: object) -> str:
        name = f"{self._prefix}/{await self._name(change) or uuid.uuid4()}"
        await self._task.record(name, {"version": VERSION, "change": change, **fields})
        return name

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        journal = await self._journal()
        if name := await self._name("read"):
            read = await self._task.record(name, {"version": VERSION, "changes": len(journal)})
            journal = journal[: checked_version(name, read)["changes"]]
        items, limit = await self._items_after(journal), resolve_session_limit(limit, self.session_settings)
        return items if limit is None or limit < 0 else items[max(0, len(items) - limit) :]

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        if items:
            await self._change("add", items=escaped(items))

    async def pop_item(self) -> TResponseInputItem | None:
        name, journal = await self._change("pop"), await self._journal()
        items = await self._items_after(journal[: journal.index(name)])
        return items[-1] if items else None

    async def clear_session(self) -> None:
        await self._change("clear")
