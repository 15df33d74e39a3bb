"""What became of each path when a workspace was brought back."""

from typing import Literal

from deadreckon.schemas import events as ev

PathFate = Literal["returned", "reverted", "removed"]

# The log says how the folder had moved from its commit, and the return did the opposite.
_OPPOSITES: dict[str, PathFate] = {"added": "removed", "removed": "returned", "changed": "reverted"}


def has_replaced_files(body: ev.WorkspaceRecovered) -> bool:
    return body.action not in ("unchanged", "kept", "adopted")


def of_line(line: str) -> tuple[str, PathFate] | None:
    """For a line of `WorkspaceRecovered.changed`. None if it names a path that was kept, or counts the rest."""
    path, _, kind = line.removesuffix(")").rpartition(" (")
    return (path, _OPPOSITES[kind]) if kind in _OPPOSITES else None


def told(body: ev.WorkspaceRecovered, line: str) -> str:
    fate = of_line(line) if has_replaced_files(body) else None
    return line if fate is None else "{} ({})".format(*fate)
