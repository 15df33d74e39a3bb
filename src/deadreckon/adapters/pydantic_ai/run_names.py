"""Names for what an agent does in a task, which come out the same each time that the program runs."""

from collections import Counter
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai import RunContext

from deadreckon.adapters.odd_text import escaped
from deadreckon.client.program.task import Task
from deadreckon.client.program.task_base import enclosing
from deadreckon.errors import UsageError
from deadreckon.schemas import limits
from deadreckon.schemas.envelope import digest

delegating_call: ContextVar[str] = ContextVar("delegating_call", default="")
"""The place of the unrecorded tool that is running. The runs that it starts are counted apart from all others."""

_counts: WeakKeyDictionary[Task, Counter[str]] = WeakKeyDictionary()


class RunNames:
    """Counts within one place, so that the order in which parallel calls reach us does not matter."""

    def __init__(self) -> None:
        if (task := enclosing.get()) is None:
            raise UsageError("run this agent inside the block of client.task(...)")
        self.task, self._counts = task, _counts.setdefault(task, Counter())

    def next_run_id(self, agent: str) -> str:
        stem = f"{delegating_call.get()}{agent}"
        self._counts[stem] += 1
        return f"{self.task.id}:{stem}-{self._counts[stem]}"

    def place(self, ctx: RunContext[Any] | None) -> str:
        if ctx is None:
            return ""
        run = (ctx.run_id or "").removeprefix(f"{self.task.id}:")
        return f"{run}/{ctx.run_step}/" + (f"{ctx.tool_call_id}/" if ctx.tool_call_id else "")

    def take(self, stem: str) -> str:
        self._counts[stem] += 1
        name = escaped(stem if (count := self._counts[stem]) == 1 else f"{stem}#{count}")
        # Some providers put a long signature in a call's id.
        room = limits.CALL_NAME_CHARS // 2
        return name if len(name) <= room else f"{name[:room]}~{digest(ascii(name).encode())[:32]}"

    def give_back(self, stem: str) -> None:
        self._counts[stem] -= 1
