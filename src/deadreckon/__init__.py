"""Recovery for AI agents: memory, workspace and a ledger of outside actions, from one event stream."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deadreckon.client.connection import BlockingClient, Client, connect
    from deadreckon.client.handle import BlockingTaskHandle, Event, TaskHandle
    from deadreckon.client.program.blocking_task import BlockingTask
    from deadreckon.client.program.children import BlockingChild, Child
    from deadreckon.client.program.task import Task
    from deadreckon.errors import (
        ApprovalNeeded,
        BadMessage,
        BatchFailed,
        CallFailed,
        ChildFailed,
        DeadreckonError,
        LeaseLost,
        NeedsDecision,
        NoResult,
        OutcomeUnknown,
        PathLeft,
        Stopped,
        UsageError,
        WaitTimeout,
    )
    from deadreckon.tools.definition import AlreadyDone, Call, Rejected, Tool, Uncertain, tool
    from deadreckon.tools.dynamic import DynamicTool
    from deadreckon.tools.programs import Program, agent, program

__all__ = [
    "AlreadyDone",
    "ApprovalNeeded",
    "BadMessage",
    "BatchFailed",
    "BlockingChild",
    "BlockingClient",
    "BlockingTask",
    "BlockingTaskHandle",
    "Call",
    "CallFailed",
    "Child",
    "ChildFailed",
    "Client",
    "DeadreckonError",
    "DynamicTool",
    "Event",
    "LeaseLost",
    "NeedsDecision",
    "NoResult",
    "OutcomeUnknown",
    "PathLeft",
    "Program",
    "Rejected",
    "Stopped",
    "Task",
    "TaskHandle",
    "Tool",
    "Uncertain",
    "UsageError",
    "WaitTimeout",
    "agent",
    "connect",
    "program",
    "tool",
]
# Cheapest first, so that a file of tools imports little.
_MODULES = (
    "errors",
    "tools.definition",
    "tools.dynamic",
    "tools.programs",
    "client.connection",
    "client.handle",
    "client.program.children",
)


def __getattr__(name: str) -> object:
    # Lazy, so that `deadreckon --help` imports next to nothing.
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := import_module(f"{__name__}.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
