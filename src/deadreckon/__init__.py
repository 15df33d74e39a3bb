"""Recovery for AI agents: memory, workspace and a ledger of outside actions, from one event stream."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deadreckon.api.connection import BlockingClient, Client, connect
    from deadreckon.api.handle import BlockingTaskHandle, TaskHandle
    from deadreckon.api.submitted import Event
    from deadreckon.api.task import BlockingTask, Task
    from deadreckon.dynamic_tools import DynamicTool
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
    from deadreckon.tools import Call, Rejected, Tool, Uncertain, tool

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
_MODULES = ("errors", "tools", "dynamic_tools", "api.connection", "api.submitted")


def __getattr__(name: str) -> object:
    # Lazy, so that `deadreckon --help` imports next to nothing.
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := import_module(f"{__name__}.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
