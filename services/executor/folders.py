"""Which folder a lease works in, and the locks on it."""

import os
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote, urlsplit

from deadreckon.errors import Unavailable, WorkspaceError
from deadreckon.host import folder_claim, traces
from deadreckon.host.home import Home, host_of
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views.routes import COMMAND_TOOLS
from deadreckon.services.executor.lease import Lease


def _may_still_write(home: Home, task: Task) -> list[Operation]:
    """Cut-off operations whose worker is on this host and alive, as a paused one is."""
    return [
        op
        for op in task.files.uncommitted
        if (last := op.attempts[-1]).over_at is None
        and host_of(last.worker) == home.host
        and not home.is_dead(last.worker)
    ]


def _named_paths(task: Task) -> list[str]:
    setup, source = task.setup, task.setup.source or ""
    paths = [setup.workspace, *(setup.sandbox.shared + setup.sandbox.readable if setup.sandbox else ())]
    paths.append(setup.model.removeprefix("script:") if setup.model.startswith("script:") else None)
    # Git takes anything for a path unless a colon comes before the first slash.
    is_local = ":" not in source.partition("/")[0] or source.lower().startswith("file:")
    paths.append((unquote(urlsplit(source).path) if ":" in source.partition("/")[0] else source) if is_local else None)
    return [path for path in paths if path]


def check_allowed(lease: Lease) -> None:
    """Whoever submits to a pool names paths on a host that is not theirs."""
    allowed, home = lease.context.settings.folders, lease.context.home.path
    for named in _named_paths(lease.state) if lease.in_pool else ():
        path = Path(os.path.realpath(named))
        if path.is_relative_to(home) or not (allowed is None or any(map(path.is_relative_to, allowed))):
            where = "in DEADRECKON_HOME" if path.is_relative_to(home) else f"outside {', '.join(allowed or ())}"
            raise WorkspaceError(
                f"{named} is {where}, where this pool does not work. Use a Git URL, or see the setting `folders`."
            )


def claim(lease: Lease) -> tuple[Path | None, ExitStack]:
    home, state = lease.context.home, lease.state
    if not state.setup.has_workspace or not lease.has_access:
        return None, ExitStack()
    writers = _may_still_write(home, state)
    if state.setup.workspace is not None:
        # There is no other folder to move to. Commands aside, which we can end, such a tool must be waited out.
        if op := next((op for op in writers if not op.external and op.tool not in COMMAND_TOOLS), None):
            worker = op.attempts[-1].worker
            raise Unavailable(f"{op.id} ({op.tool}) may still write in the workspace. End or wake the worker {worker}.")
        folder = Path(state.setup.workspace)
        if state.files.snapshot is None:  # whoever submitted it to a pool may be on another host
            folder_claim.make_workspace(folder)
    else:
        last = Path(state.files.path or "")
        folder = last if last.parent == home.workspaces else traces.workspace(home, state.id)
        # FENCED: a worker that wakes finds its old folder, and never learns of this one.
        if writers or folder_claim.is_claimed(home, folder):
            folder = traces.workspace(home, state.id, lease.epoch)
    return folder, folder_claim.claim(home, folder, state.id)
