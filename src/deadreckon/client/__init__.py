"""Every use case, once. The CLI, the console and Python programs all call it, and it prints nothing."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deadreckon.client import (  # noqa: F401
        administration,
        audit,
        control,
        decisions,
        endings,
        files,
        flags,
        history,
        inventories,
        queries,
        reports,
        runs,
        schedules,
        setups,
        starts,
        tasks,
    )


def __getattr__(name: str) -> ModuleType:
    """A module is imported when it is first used, so that `deadreckon --help` imports none."""
    if find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
