"""Brings a task back under a new lease: processes, then the workspace, then the tools, which may live in it."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio

from deadreckon.concurrency.groups import task_group
from deadreckon.errors import ToolError, Unavailable
from deadreckon.host import sandbox
from deadreckon.host.home import host_of
from deadreckon.runtime import process_cleanup
from deadreckon.schemas import events as ev
from deadreckon.schemas.mcp import MCP_RESOURCE
from deadreckon.schemas.work import Authorize
from deadreckon.services.executor import toolset
from deadreckon.services.executor.authority import load_policy, record_tools
from deadreckon.services.executor.builtin.commands import Commands, clear_spool, printed
from deadreckon.services.executor.head_start import HeadStart, Meanwhile
from deadreckon.services.executor.lease import ACTOR, Lease
from deadreckon.services.executor.loading import load_tools
from deadreckon.services.executor.mcp_tools import McpTools, Servers, recorded_servers, refuse_escapes
from deadreckon.services.executor.phases import NeedsPerson, PhaseFailed, phase, timed
from deadreckon.services.executor.toolset import Toolset
from deadreckon.services.executor.workspace_recovery import WorkspaceRecovery


class Recovered(NamedTuple):
    tools: Toolset | None
    """None if a person must first decide about the workspace, or it must be made again."""
    reconciling_since: float | None = None
    """Set if it left something unsettled. The session records that phase when it ends."""


async def recover(
    lease: Lease,
    pool_tools: Sequence[str] | None,
    mcp: McpTools,
    commands: type[Commands],
    meanwhile: Meanwhile,
) -> Recovered:
    """If the files take a while, `meanwhile` runs beside it."""
    load = partial(_load, lease, pool_tools, mcp, commands)
    async with task_group() as group:
        try:
            return await _recover(lease, load, HeadStart(lease, group, load, meanwhile))
        except (PhaseFailed, Unavailable) as error:
            failure = error  # a read that is claimed must first be seen to its end
    raise failure


async def _recover(lease: Lease, load: Callable[[], Awaitable[Toolset]], head_start: HeadStart) -> Recovered:
    started, context, state = anyio.current_time(), lease.context, lease.state
    records = [ev.PhaseRecord("replay", round(lease.task.take_replay_seconds(), 4))]
    wishes = state.leases.recoveries_wanted
    try:
        if lease.folder is not None and lease.sandbox is not None:
            with phase("workspace"):
                await context.machine.in_thread(sandbox.find)
        await _recover_files(lease, records, head_start)
        await head_start.withdraw()
        tools = await load()
    except (PhaseFailed, Unavailable) as failure:
        await head_start.withdraw()
        if state.leases.stall is None or lease.is_ahead_of_files:  # once, however long an outage lasts
            await lease.append(ev.PhasesRecorded(lease.epoch, tuple(records)))
        if not isinstance(failure.__cause__, NeedsPerson):
            raise
        await lease.append(failure.__cause__.question)
        return Recovered(None)
    if not (is_unsettled := bool(state.ledger.unsettled)):
        records.append(ev.PhaseRecord("reconcile", 0.0))
    finished = ev.RecoveryFinished(lease.epoch, round(anyio.current_time() - started, 3), tuple(records))
    if not await lease.decide(lambda task: finished if task.leases.recoveries_wanted == wishes else None):
        await lease.append(ev.PhasesRecorded(lease.epoch, finished.phases))
        return Recovered(None)
    return Recovered(tools, anyio.current_time() if is_unsettled else None)


async def _load(lease: Lease, pool_tools: Sequence[str] | None, mcp: McpTools, commands: type[Commands]) -> Toolset:
    """The tools and the policy."""
    context, state = lease.context, lease.state
    with phase("tools"):
        references = state.setup.tools if pool_tools is None else pool_tools
        references = () if lease.program else references
        directory = state.setup.directory if pool_tools is None else None
        users_tools = await context.machine.in_thread(partial(load_tools, references, directory))
        if lease.program is None and (servers := _mcp_servers(lease)):
            users_tools = await context.machine.in_thread(partial(mcp.added_to, users_tools, servers))
        tools = await toolset.assemble(lease, users_tools, references, commands)
        _refuse_lost_servers(lease, tools)
        if lease.has_access and tools.tools:  # a program records its own as it offers them
            await record_tools(lease, tools, references)
    await load_policy(lease)
    return tools


def _mcp_servers(lease: Lease) -> Servers:
    ours, setup = lease.context.settings, lease.state.setup
    with phase("policy"):  # where a settings file that cannot be read is reported
        servers, config = (ours.mcp, ours.config) if lease.in_pool else (recorded_servers(setup), setup.config)
    refuse_escapes(servers, config, lease.sandbox, lease.folder)
    return servers


def _refuse_lost_servers(lease: Lease, tools: Toolset) -> None:
    """Tools that left with the settings file would take their lookups with them, and nobody chose that."""
    setup, reach = lease.state.setup, lease.state.authority.reach
    lost = [name for name in reach if name not in tools.tools and (reach[name].resource or "").startswith(MCP_RESOURCE)]
    if lost and setup.config and not (lease.in_pool or setup.own_loop or Path(setup.config).is_file()):
        raise ToolError(
            f"the task's settings file {setup.config} is gone, and so is its tool {lost[0]}. "
            "Put the file back, or an empty one to go on without its MCP servers."
        )


async def _recover_files(lease: Lease, records: list[ev.PhaseRecord], head_start: HeadStart) -> None:
    with phase("store"), timed(records, "authorization"):
        if lease.folder is not None:
            await lease.ask_snapshotter(Authorize(lease.place), type(None))
    with phase("worker"):
        await _clean_up_processes(lease)
    if lease.state.step_has_workspace and str(lease.folder) == lease.state.files.path:
        return  # ONE-COMMIT: it was not cut off, and would go on without what it has written
    cut_off = list(lease.state.files.uncommitted)
    with phase("workspace"):
        if lease.folder is not None:
            await WorkspaceRecovery(lease, records, head_start).run()
    for op in cut_off:
        clear_spool(lease.spool / op.id)


async def _clean_up_processes(lease: Lease) -> None:
    context, state = lease.context, lease.state
    await process_cleanup.reap_dead_workers(context, lease.task, ACTOR)
    await process_cleanup.tend_jobs(context, lease.task, ACTOR)
    for job in state.ledger.running_jobs:
        if job.host != context.home.host:
            await process_cleanup.end_job(context, lease.task, job, ACTOR, ev.JobEnded(job.id, "lost"))
    for op in [op for op in state.files.uncommitted if op.tool == "shell"]:
        last = op.attempts[-1]
        if last.over_at is None and host_of(last.worker) == context.home.host:  # its worker may be only paused
            await context.machine.end_processes(f"{last.worker}/{op.key}")
        if op.printed is None and (output := await context.machine.in_thread(partial(printed, lease.spool / op.id))):
            await lease.append(ev.EvidenceRecorded(op.id, len(op.attempts), "output", await lease.pack(output)))
