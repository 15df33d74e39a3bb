"""Loads the policy and records the tools. What the task could have changed in them only tightens."""

import hashlib
import inspect
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from deadreckon.config import settings
from deadreckon.projections.decide import tightening
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.schemas.mcp import MCP_RESOURCE
from deadreckon.schemas.values import Policy, shorten
from deadreckon.services.executor.lease import Lease
from deadreckon.services.executor.phases import phase
from deadreckon.services.executor.toolset import Toolset
from deadreckon.storage import files
from deadreckon.tools.definition import Tool

# Definitions stay in the event for as long as they fit, so that a task with no workspace needs no store.
_DEFINITIONS_BYTES = 256 * 1024
# A file's times come from a coarser clock than ours.
_SLACK_SECONDS = 0.02
_LINKS_FOLLOWED = 8


def _links_to(path: Path, depth: int = 0) -> Iterator[Path]:
    for part in filter(os.path.islink, (path, *path.parents) if depth < _LINKS_FOLLOWED else ()):
        yield (link := Path(os.path.realpath(part.parent), part.name))
        yield from _links_to(link.parent / os.readlink(link), depth + 1)


def _could_have_changed(lease: Lease, path: Path) -> bool:
    """Whether the file or a link to it lies where the task writes, or was last changed while a command of it ran."""
    state, way = lease.state, {Path(os.path.realpath(path)), *_links_to(path)}
    if state.family.lineage is not None:  # any task of its tree could have
        return True
    folders = (lease.folder, *(lease.sandbox.shared if lease.sandbox else ()))
    if any(folder and each.is_relative_to(folder) for folder in folders for each in way):
        return _has_acted(state)
    if lease.sandbox is not None:
        return False
    changes, now = [], lease.context.machine.now()
    for each in way:
        with suppress(OSError):
            changes.append(each.lstat().st_ctime)
    commands = (each for op in state.ledger.operations.values() if op.tool == "shell" for each in op.attempts)
    spans = [(each.started_at, each.over_at) for each in commands]
    spans += [(state.ledger.operations[job.op].intended_at, job.ended_at) for job in state.ledger.jobs.values()]
    spans += [
        (state.ledger.operations[child.op].intended_at, child.news_at if child.has_ended else None)
        for child in state.family.children.values()
        if child.setup is not None and child.setup.has_workspace
    ]
    if not path.exists():
        return bool(spans)
    return any(
        began - _SLACK_SECONDS <= at <= (ended or now) + _SLACK_SECONDS for began, ended in spans for at in changes
    )


def _has_acted(state: Task) -> bool:
    attempts = (each for op in state.ledger.operations.values() for each in op.attempts)
    return bool(state.program.steps or state.origin) or any(each.contract.effect != "none" for each in attempts)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


async def _withhold(lease: Lease, of: Literal["policy", "contracts"], stated: object, details: list[str]) -> None:
    digest, pending = _digest(stated) if details else None, lease.state.authority.withheld.get(of)
    if digest != (pending and pending.digest):
        await lease.append(
            ev.LooseningWithheld(of, digest, tuple(shorten(each, 500) for each in details[: limits.LISTED_PATHS]))
        )


def _notes(lease: Lease, config: Path | None, also: Path | None = None) -> list[Path]:
    """For each folder whose settings the task may use: it names the last task that loosened a policy there."""
    home, source = lease.context.home, lease.state.setup.source
    origin = Path(source) if source and os.path.isabs(source) else None
    folders = dict.fromkeys([lease.folder, config and config.parent, origin, also])
    return [home.path / "loosened" / home.folder_key(folder) for folder in folders if folder]


async def _policy_left_behind(lease: Lease, config: Path | None) -> Policy | None:
    """So that a new task does not begin with what an earlier one loosened."""
    if lease.state.ledger.operations:
        return None
    here = None
    with suppress(OSError):  # the current directory may have been deleted
        here = None if lease.in_pool else Path.cwd()
    for note in filter(Path.is_file, _notes(lease, config, here)):
        async with lease.context.log.open(note.read_text(), must_exist=False) as earlier:
            if "policy" in earlier.state.authority.withheld:
                return earlier.state.authority.policy
    return None


async def load_policy(lease: Lease) -> None:
    """Read the policy as it is now. If its file is gone, the last one stands."""
    state = lease.state
    recorded = None if lease.in_pool else state.setup.config
    path = Path(recorded) if recorded else lease.context.settings.config
    stated = None
    if path is not None and path.is_file():
        with phase("policy"):
            # A file that the task never named can add a policy, but its silence removes none.
            stated = settings.read_file(path).get("policy", Policy() if recorded or lease.in_pool else None)
    left_behind = await _policy_left_behind(lease, path)
    in_doubt = left_behind is not None or "policy" in state.authority.withheld
    if (stated or Policy()) == state.authority.policy and not in_doubt:
        return
    policy, details = stated or state.authority.policy, []
    suspect = in_doubt or (path and _could_have_changed(lease, path))
    if suspect and state.authority.accepted.get("policy") != _digest(stated):
        policy = tightening.policy(left_behind or state.authority.policy, stated or Policy(), state.authority.contracts)
        details = tightening.differences(policy, stated or Policy(), f"{path or 'the settings file is gone'}: ")
    await _withhold(lease, "policy", stated, details)
    for note in _notes(lease, path) if details else ():
        if not note.is_file() or note.read_text() != state.id:
            files.write_file(note, state.id.encode())
    if policy != state.authority.policy:
        await lease.append(ev.PolicyLoaded(policy))


def _sources(lease: Lease, tool: Tool[..., Any], references: Iterable[str]) -> Iterable[Path]:
    """The files that say what this tool's contract is."""
    if (tool.reach.resource or "").startswith(MCP_RESOURCE):
        config = lease.context.settings.config if lease.in_pool else lease.state.setup.config
        return [Path(config)] if config else []
    code = getattr(inspect.unwrap(tool.function), "__code__", None)
    return map(Path, {*filter(settings.is_file_reference, references), *([code.co_filename] if code else [])})


async def _contracts(lease: Lease, tools: Toolset, references: Iterable[str]) -> dict[str, Contract]:
    state, stated = lease.state, {name: tool.contract for name, tool in tools.tools.items()}
    known, is_first = state.authority.contracts, state.authority.definitions is None
    if is_first and (lineage := state.family.lineage) is not None:
        # A program's record has only the tools that it has called.
        known, is_first = ({} if lineage.has_all_tools else stated) | lineage.contracts, False
    exposed = [
        name
        for name, tool in tools.tools.items()
        if stated[name] != known.get(name) and name not in tools.built_in and not is_first
        if "contracts" in state.authority.withheld
        or any(_could_have_changed(lease, p) for p in _sources(lease, tool, references))
    ]
    accepted = state.authority.accepted.get("contracts") == _digest(stated)
    contracts = tightening.contracts(known, stated, () if accepted else exposed)
    details = [line for name in exposed for line in tightening.differences(contracts[name], stated[name], f"{name}: ")]
    await _withhold(lease, "contracts", stated, details)
    return contracts


async def record_tools(lease: Lease, tools: Toolset, references: Iterable[str]) -> None:
    context, state, contracts = lease.context, lease.state, await _contracts(lease, tools, references)
    described = msgspec.json.decode(msgspec.json.encode([tool.definition for tool in tools.tools.values()]))
    recorded = await lease.unpack(state.authority.definitions) if state.authority.definitions else None
    reach = {name: tool.reach for name, tool in tools.tools.items() if tool.reach != Reach()}
    is_same = (contracts, reach) == (state.authority.contracts, state.authority.reach)
    if not is_same or context.log.mask.value(described) != recorded:
        definitions = await lease.pack(described, _DEFINITIONS_BYTES)
        shapes = {name: tool.shape for name, tool in tools.tools.items()}
        await lease.append(ev.ToolsLoaded(contracts, definitions, reach, shapes))
