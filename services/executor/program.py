"""A user's own loop, as the lease holder sees it: the tools that it has handed over, and the calls that it waits on."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import anyio

from deadreckon.concurrency.waiting import Latch
from deadreckon.projections.state.operation import Operation
from deadreckon.schemas import limits
from deadreckon.tools.definition import Tool


class ToolRunner(Protocol):
    """Calls a tool's functions where the program wants them run."""

    def __call__(self, function: Callable[[], Any]) -> Any:
        """It may block."""

    @property
    def has_loop(self) -> bool: ...

    async def on_its_loop(self, function: Callable[[], Awaitable[Any]]) -> "asyncio.Task[Any]":
        """For a coroutine function, which needs no thread. Gives its task once that is done."""


class Offer(NamedTuple):
    tool: Tool[..., Any]
    caller: ToolRunner | None = None


@dataclass
class HostedRun:
    by_tool: dict[str, Offer] = field(default_factory=dict)
    by_call: dict[str, Offer] = field(default_factory=dict)
    """Calls side by side may bring different tools of one name, and each has its own caller."""
    awaited: list[str] = field(default_factory=list)
    working: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    """Held while files may be half changed."""
    has_reached: Callable[[Operation], bool] = lambda _: True
    missed_before: Callable[[Operation], str | None] = lambda _: None
    has_turn: Callable[[Operation], bool] = lambda _: True
    """Not while another branch's step has the workspace."""
    widths: list[int] = field(default_factory=list)
    """The concurrency of each map that is under way."""
    servable: Collection[str] | None = None
    """The programs that a child's worker will find, if that is not up to this run."""
    child_tools: tuple[str, ...] = ()
    """Where it finds them otherwise."""
    nudged: bool = False
    on_nudge: Callable[[], None] | None = None

    def offer_for(self, op: Operation) -> Offer | None:
        return self.by_call.get(op.name or "") or self.by_tool.get(op.tool)

    def has_tool(self, op: Operation) -> bool:
        return self.offer_for(op) is not None

    def awaits(self, op: Operation) -> bool:
        return op.name in self.awaited and self.has_turn(op)

    @property
    def calls_at_once(self) -> int:
        return max([limits.CALLS_AT_ONCE, *self.widths])

    def nudge(self) -> None:
        """More can be run, with no event to say so."""
        self.nudged = True
        if self.on_nudge is not None:
            self.on_nudge()

    def next_nudge(self) -> Latch:
        """It is open already if there was one since the holder last looked."""
        latch = Latch()
        self.on_nudge = latch.open
        if self.nudged:
            latch.open()
        return latch
