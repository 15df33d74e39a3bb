"""Every use case, once. The CLI, the console and Python programs all call it, and it prints nothing."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deadreckon.client import (
        administration,
        audit,
        control,
        decisions,
        files,
        history,
        inventories,
        queries,
        reports,
        runs,
        setups,
        tasks,
    )

__all__ = [
    "administration",
    "audit",
    "control",
    "decisions",
    "files",
    "history",
    "inventories",
    "queries",
    "reports",
    "runs",
    "setups",
    "tasks",
]


def __getattr__(name: str) -> ModuleType:
    """A module is imported when it is first used, so that `deadreckon --help` imports none."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
