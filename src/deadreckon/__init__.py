"""Recovery for AI agents: memory, workspace and a ledger of outside actions, from one event stream."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deadreckon.tools import Call, Rejected, Tool, Uncertain, tool

__all__ = ["Call", "Rejected", "Tool", "Uncertain", "tool"]


def __getattr__(name: str) -> object:
    # Lazy, so that `deadreckon --help` imports next to nothing.
    if name in __all__:
        from deadreckon import tools

        return getattr(tools, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
