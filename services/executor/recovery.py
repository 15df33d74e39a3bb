"""Brings a task back under a new lease: leftovers, then the workspace, then the tools, which may live in it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import anyio
import msgspec

from deadreckon import settings
from deadreckon.errors import DeadreckonError, Unavailable, WorkspaceGone
from deadreckon.projections import workspace
from deadreckon.runtime import leftovers
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Policy, Snapshot
from deadreckon.schemas.work import Checkpoint, Found, Inspect, Restore, Save, Seed
from deadreckon.services.executor import toolset
from deadreckon.services.executor.command_tools import clear_spool, printed
from deadreckon.services.executor.footprint import read_footprint
from deadreckon.services.executor.lease import ACTOR, Lease
from deadreckon.services.executor.loading import load_tools
from deadreckon.services.executor.toolset import Toolset
from deadreckon.snapshots import tree

logger = logging.getLogger(__name__)

# Definitions stay in the event for as long as they fit, so that a task with no workspace needs no store.
_DEFINITIONS_BYTES = 256 * 1024


class PhaseFailed(Exception):
    def __init__(self, phase: ev.Phase, error: Exception) -> None:
        super().__init__(str(error))
        self.phase: ev.Phase = phase


@contextmanager
def phase(name: ev.Phase) -> Iterator[None]:
    try:
        yield
    except (Unavailable, WorkspaceGone):
        raise  # neither fails a task: the one is waited out, the other recovered from
    except (DeadreckonError, OSError) as error:
        raise PhaseFailed(name, error) from error


async def recover(lease: Lease, pool_tools: Sequence[str] | None) -> Toolset | None:
    """None if a person must first decide about the workspace."""
    started, context, state = anyio.current_time(), lease.context, lease.state
    with phase("worker"):
        await _end_leftovers(lease)
    cut_off = list(state.uncommitted)
    with phase("workspace"):
        if lease.folder is not None and not await _recover_workspace(lease):
            return None
    for op in cut_off:
        clear_spool(lease.spool / op.id)
    with phase("tools"):
        references = state.setup.tools if pool_tools is None else pool_tools
        directory = state.setup.directory if pool_tools is None else None
        tools = toolset.assemble(lease, await context.machine.in_thread(partial(load_tools, references, directory)))
        await _record_tools(lease, tools)
    await load_policy(lease, in_pool=pool_tools is not None)
    await lease.append(ev.RecoveryFinished(lease.epoch, round(anyio.current_time() - started, 3)))
    return tools


async def _end_leftovers(lease: Lease) -> None:
    context, state = lease.context, lease.state
    await leftovers.reap_dead_workers(context, lease.task, ACTOR)
    await leftovers.tend_jobs(context, lease.task, ACTOR)
    for job in state.running_jobs:
        if job.host != context.home.host:
            await leftovers.end_job(context, lease.task, job, ACTOR, ev.JobEnded(job.id, "lost"))
    for op in list(state.uncommitted):
        if op.tool == "shell" and (output := await context.machine.in_thread(partial(printed, lease.spool / op.id))):
            content = await context.pack(state.id, output)
            if content != op.printed:
                await lease.append(ev.EvidenceRecorded(op.id, len(op.attempts), "output", content))


async def _recover_workspace(lease: Lease) -> bool:
    state = lease.state
    committed = state.snapshot
    found = await lease.ask_snapshotter(Inspect(*lease.place, committed.id), Found) if committed else Found(None)
    cut_off = next((op for op in state.uncommitted if not op.external), None)
    plan = workspace.plan(state, found, read_footprint(lease.spool / cut_off.id) if cut_off else None)
    changed = tree.sample([f"{tree.shown(change.path)} ({change.kind})" for change in found.changes])
    if plan.action == "ask":
        await lease.append(ev.WorkspaceQuestioned(plan.reason, changed))
        return False
    if plan.action == "seed":
        await lease.ask_snapshotter(Seed(*lease.place, str(state.setup.source)), type(None))
    restores = committed is not None and plan.action in ("restored", "rolled_back")
    if committed is not None and restores:
        await _restore(lease, committed, jobs_too=plan.action == "restored")
    snapshot = await lease.ask_snapshotter(Checkpoint(*lease.place, adopt=True), Snapshot)
    if committed is not None and restores:
        # What the committed snapshot had left out is what the model needs to hear of.
        left_out = {name: getattr(committed, name) for name in ("excluded", "skipped", "unstable")}
        snapshot = msgspec.structs.replace(snapshot, **left_out)
    action = "adopted" if plan.action == "seed" else plan.action
    await lease.append(ev.WorkspaceRecovered(action, str(lease.folder), snapshot, changed))
    return True


async def _restore(lease: Lease, committed: Snapshot, *, jobs_too: bool) -> None:
    for job in lease.state.running_jobs if jobs_too else ():  # they work in files that are gone
        await leftovers.end_job(lease.context, lease.task, job, ACTOR, ev.JobEnded(job.id, "lost"))
    saved: Snapshot | None = await lease.ask_snapshotter(Save(*lease.place), Snapshot | None)  # type: ignore[arg-type]
    if saved is not None and saved.entries:
        await lease.append(ev.WorkspaceSaved(saved))  # NOTHING-DESTROYED: pinned before anything is replaced
    restore = Restore(*lease.place, committed.id, saved.id if saved else None)
    if dropped := await lease.ask_snapshotter(restore, list[str]):
        logger.warning("%s: the restore could not set %s", lease.state.id, ", ".join(tree.sample(dropped)))


async def _record_tools(lease: Lease, tools: Toolset) -> None:
    contracts = {name: tool.contract for name, tool in tools.tools.items()}
    described = msgspec.json.decode(msgspec.json.encode([tool.definition for tool in tools.tools.values()]))
    definitions = await lease.context.pack(lease.state.id, described, _DEFINITIONS_BYTES)
    if (contracts, definitions) != (lease.state.contracts, lease.state.definitions):
        await lease.append(ev.ToolsLoaded(contracts, definitions))


async def load_policy(lease: Lease, *, in_pool: bool) -> None:
    """Read the policy as it is now. If its file is gone, the last one stands."""
    recorded = lease.state.setup.config
    path = lease.context.settings.config if in_pool else Path(recorded) if recorded else None
    if path is not None and path.is_file():
        with phase("policy"):
            policy = settings.read_file(path).get("policy", Policy())
        if policy != lease.state.policy:
            await lease.append(ev.PolicyLoaded(policy))
