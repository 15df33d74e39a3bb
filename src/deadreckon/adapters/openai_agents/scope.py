"""Names that come out the same each time the program runs, whatever else runs beside them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from deadreckon.adapters.ledgered import VERSION, Matching, checked_version
from deadreckon.client.bridge import inside_tool
from deadreckon.client.program.task import Task
from deadreckon.errors import UsageError

enclosing_scope: ContextVar["Scope | None"] = ContextVar("scope", default=None)
_counts: WeakKeyDictionary[Task, Counter[str]] = WeakKeyDictionary()


@dataclass
class Scope:
    """A `durable` block, a run in it, or a call of an agent as a tool."""

    task: Task
    matching: Matching
    path: str
    turns: int = 0
    children: int = field(default=0, init=False)
    unchecked: dict[str, Any] | None = field(default=None, init=False)
    """What a run starts from, until that has been compared with the record."""
    as_sent: dict[str, str] = field(default_factory=dict)
    """By call id, the arguments of the last turn that the SDK has been given in another form."""

    async def check_start(self) -> None:
        """Recorded answers fit only the question that they were given for."""
        if self.unchecked is None:
            return
        start = {"version": VERSION, **self.unchecked}
        if checked_version(self.path, await self.task.record(self.path, start)) != start:
            raise UsageError(
                f"{self.task.id}: {self.path!r} began with another input, session or way of streaming to it. "
                "Give a new run a name of its own, as in durable(task, name=...), or take the input from a task.step."
            )
        self.unchecked = None

    def numbered(self, label: str) -> str:
        counts = _counts.setdefault(self.task, Counter())
        counts[stem := f"{self.path}/{label}"] += 1
        return f"{stem}-{counts[stem]}"

    def child(self, path: str) -> "Scope":
        self.children += 1
        return replace(self, path=path, turns=0)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = enclosing_scope.set(self)
        try:
            yield
        finally:
            enclosing_scope.reset(token)


def current_scope() -> Scope | None:
    """None inside a ledgered tool too: its receipt stands for all that it does, and a later run skips it."""
    scope = enclosing_scope.get()
    return None if scope is None or inside_tool.get() is scope.task else scope


def checked_task(task: object) -> Task:
    if not isinstance(task, Task):
        raise UsageError(
            f"this takes an async task, not a {type(task).__name__}. "
            "Write: async with deadreckon.connect() as client, client.task(ID) as task"
        )
    return task
