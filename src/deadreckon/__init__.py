"""Recovery for AI agents: memory, workspace and a ledger of outside actions, from one event stream."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deadreckon.client.connection import BlockingClient, Client, connect
    from deadreckon.client.handle import BlockingTaskHandle, Event, TaskHandle
    from deadreckon.client.program.task import BlockingTask, Task
    from deadreckon.errors import (
        ApprovalNeeded,
        CallFailed,
        DeadreckonError,
        LeaseLost,
        NeedsDecision,
        OutcomeUnknown,
        PathLeft,
        Stopped,
        UsageError,
    )
    from deadreckon.tools.definition import Call, Rejected, Tool, Uncertain, tool
    from deadreckon.tools.dynamic import DynamicTool

__all__ = [
    "ApprovalNeeded",
    "BlockingClient",
    "BlockingTask",
    "BlockingTaskHandle",
    "Call",
    "CallFailed",
    "Client",
    "DeadreckonError",
    "DynamicTool",
    "Event",
    "LeaseLost",
    "NeedsDecision",
    "OutcomeUnknown",
    "PathLeft",
    "Rejected",
    "Stopped",
    "Task",
    "TaskHandle",
    "Tool",
    "Uncertain",
    "UsageError",
    "connect",
    "tool",
]
# Cheapest first, so that a file of tools imports little.
_MODULES = ("errors", "tools.definition", "tools.dynamic", "client.connection", "client.handle")


def __getattr__(name: str) -> object:
    # Lazy, so that `deadreckon --help` imports next to nothing.
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := import_module(f"{__name__}.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
