"""Turns what a user states into a task's setup, and refuses one that cannot work."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from deadreckon.client.control import Notify
from deadreckon.config.settings import Settings, absolute, anchored_tools
from deadreckon.errors import UsageError
from deadreckon.host import folder_claim, sandbox
from deadreckon.log.task_log import check_id
from deadreckon.projections.views import inbox
from deadreckon.runtime.context import Context
from deadreckon.schemas.values import Setup
from deadreckon.services.agent import providers
from deadreckon.services.agent.script_model import read_script
from deadreckon.services.executor import mcp_tools
from deadreckon.tools.definition import Tool

_HINTS = 3


def placement(
    settings: Settings, workspace: str | None, source: str | None, pool: str | None, *, names_tools: bool
) -> dict[str, Any]:
    """The parts of a setup that say where a task works."""
    if source is not None and workspace is not None:
        raise UsageError("give --workspace to work in place or --from to work on a copy, not both")
    if pool is not None and names_tools:
        raise UsageError("a pool's workers bring their own tools. Pass --tools to `up` or `serve executor`.")
    return {
        **({} if workspace is None else {"workspace": str(workspace_folder(workspace, settings.home))}),
        **({} if source is None else {"source": _source(source)}),
        **({} if pool is None else {"pool": check_id(pool), "tools": ()}),
    }


def tool_references(task_id: str, tools: Sequence[Tool[..., Any] | str | Path]) -> tuple[str, ...]:
    """Tools that are passed as objects go in a module that exists only in this process."""
    named = anchored_tools(str(each) for each in tools if not isinstance(each, Tool))
    if not (objects := [each for each in tools if isinstance(each, Tool)]):
        return named
    name = f"passed_to_submit_by_the_program_of_{task_id}"
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({f"tool_{i}": each for i, each in enumerate(objects)})
    return (*named, name)


async def loading(context: Context, check: Callable[[], None]) -> None:
    """It imports tools. Some modules load only on the main thread, and a program's leases need ours to be free."""
    check() if threading.current_thread() is threading.main_thread() else await context.machine.in_thread(check)


def hint_at_contracts(tools: mcp_tools.Tools, notify: Notify) -> None:
    bare = [tool.name for tool in tools.values() if not tool.contract.declared]
    for name in bare[:_HINTS]:
        notify(f"Hint: {inbox.bare_tool_hint(name)}")
    if bare[_HINTS:]:
        notify(f"Hint: the same goes for {', '.join(bare[_HINTS:])}.")


def workspace_folder(given: str, home: Path) -> Path:
    folder = absolute(given)
    if not given or any(each.exists() and not each.is_dir() for each in (folder, *folder.parents)):
        raise UsageError(f"the workspace {given!r} is not a folder")
    if folder.is_relative_to(home):
        raise UsageError(
            f"the workspace {folder} lies in DEADRECKON_HOME, which no snapshot may hold. Move one of them."
        )
    return folder


def _source(given: str) -> str:
    if not given:
        raise UsageError("--from is empty. Name a folder or a Git URL.")
    if os.path.isdir(os.path.expanduser(given)) or ":" not in given:
        return str(absolute(given))
    return given


def check_new(setup: Setup, notify: Notify) -> None:
    """Refuse what cannot work before a task exists. A task that exists may need its files back first."""
    if not setup.model:
        raise UsageError("name a model, by --model or in Python by model=: openai:NAME, anthropic:NAME or script:FILE")
    if setup.pool is not None:
        return
    if setup.sandbox is not None and setup.has_workspace:
        sandbox.find()
        if missing := [path for path in setup.sandbox.shared if not os.path.isdir(path)]:
            raise UsageError(f"{missing[0]} is to be shared with the sandbox, and is not a folder")
    providers.check(setup)
    if setup.model.startswith("script:"):
        read_script(Path(setup.model.removeprefix("script:")))
    if setup.source is not None and setup.source.startswith("/") and not os.path.isdir(setup.source):
        raise UsageError(f"--from {setup.source} is neither a folder nor a Git URL")
    tools = mcp_tools.tried_for(setup)
    providers.check_tools(setup, tools.values())
    hint_at_contracts(tools, notify)
    if setup.workspace is not None and not os.path.exists(setup.workspace):
        folder_claim.make_workspace(Path(setup.workspace))
        notify(f"Created the workspace {setup.workspace}.")
