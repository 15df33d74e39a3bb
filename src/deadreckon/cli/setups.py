"""Turns flags and settings into a task's setup, and refuses one that cannot work."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deadreckon.cli.terminal import inform
from deadreckon.config import settings as configuration
from deadreckon.config import task_setup
from deadreckon.config.settings import Settings, absolute
from deadreckon.errors import UsageError
from deadreckon.host import sandbox
from deadreckon.log.task_log import check_id
from deadreckon.projections.views import inbox
from deadreckon.schemas.values import FilesChoice, Mode, Setup
from deadreckon.services.agent import providers
from deadreckon.services.agent.script_model import read_script
from deadreckon.services.executor import mcp_tools
from deadreckon.services.executor.loading import load_tools

_HINTS = 3
_SANDBOX_FLAGS = ("sandbox", "sandbox_network", "sandbox_shared")


@dataclass(frozen=True)
class Flags:
    model: str | None = None
    workspace: str | None = None
    tools: tuple[str, ...] = ()
    detach: bool = False
    pool: str | None = None
    wait: float | None = None
    max_turns: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    exclude: tuple[str, ...] = ()
    snapshots: Mode | None = None
    strict: bool | None = None
    files: FilesChoice | None = None
    sandbox: bool | None = None
    sandbox_network: bool | None = None
    sandbox_shared: tuple[str, ...] = ()
    as_json: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        names = ("model", "tools", "wait", "max_turns", "max_tokens", "max_cost", "exclude", *_SANDBOX_FLAGS)
        return with_implied({name: getattr(self, name) for name in names})


def with_implied(flags: dict[str, Any]) -> dict[str, Any]:
    if not (flags["sandbox_network"] or flags["sandbox_shared"]):
        return flags
    if flags["sandbox"] is False:
        raise UsageError("--allow-network and --share are about the sandbox, which --no-sandbox turns off")
    return flags | {"sandbox": True}


def hint_at_contracts(tools: mcp_tools.Tools) -> None:
    bare = [tool.name for tool in tools.values() if not tool.contract.declared]
    for name in bare[:_HINTS]:
        inform(f"Hint: {inbox.bare_tool_hint(name)}")
    if bare[_HINTS:]:
        inform(f"Hint: the same goes for {', '.join(bare[_HINTS:])}.")


def check_pool_tools(references: Sequence[str], settings: Settings) -> None:
    hint_at_contracts(mcp_tools.tried(load_tools(references, str(configuration.current_directory())), settings.mcp))


def chosen(settings: Settings, flags: Flags) -> dict[str, Any]:
    """The parts of a setup that the flags state."""
    given = [name for name in task_setup.RECORDED if flags.settings.get(name) not in (None, ())]
    changes = task_setup.stated(settings, given)
    if flags.snapshots is not None:
        changes["snapshots"] = flags.snapshots
    if flags.workspace is not None:
        changes |= {"workspace": str(workspace_folder(flags.workspace, settings.home)), "source": None}
    if flags.pool is not None:
        if flags.tools:
            raise UsageError("a pool's workers bring their own tools. Pass --tools to `up` or `serve executor`.")
        changes |= {"pool": check_id(flags.pool), "tools": ()}
    return changes | ({"strict": True} if flags.strict else {})


def workspace_folder(given: str, home: Path) -> Path:
    folder = absolute(given)
    if not given or any(each.exists() and not each.is_dir() for each in (folder, *folder.parents)):
        raise UsageError(f"the workspace {given!r} is not a folder")
    if folder.is_relative_to(home):
        raise UsageError(
            f"the workspace {folder} lies in DEADRECKON_HOME, which no snapshot may hold. Move one of them."
        )
    return folder


def source_of(given: str) -> str:
    if not given:
        raise UsageError("--from is empty. Name a folder or a Git URL.")
    if os.path.isdir(os.path.expanduser(given)) or ":" not in given:
        return str(absolute(given))
    return given


def check_new(setup: Setup) -> None:
    """Refuse what cannot work before a task exists. A task that exists may need its files back first."""
    if not setup.model:
        raise UsageError("name a model: --model openai:NAME, anthropic:NAME or script:FILE")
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
    hint_at_contracts(tools)
    if setup.workspace is not None and not (folder := Path(setup.workspace)).exists():
        if not folder.parent.is_dir():
            raise UsageError(f"the workspace {folder} does not exist, and nor does the folder above it")
        folder.mkdir(exist_ok=True)
        inform(f"Created the workspace {folder}.")
