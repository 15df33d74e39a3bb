"""What `run` and `resume` do: pick the task, tell control, host its workers, and report."""

import logging
import math
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from deadreckon.cli import choosing, setups, terminal, views
from deadreckon.cli.following import Follower
from deadreckon.cli.setups import Flags
from deadreckon.cli.terminal import inform
from deadreckon.client.control import ControlClient, connected
from deadreckon.concurrency import loops
from deadreckon.concurrency.groups import background_tasks
from deadreckon.concurrency.signals import until_signalled
from deadreckon.config import settings as configuration
from deadreckon.config.settings import Settings
from deadreckon.config.task_setup import changed, stated
from deadreckon.errors import Refused, UsageError
from deadreckon.host import background, folder_claim, log_output, processes, sandbox
from deadreckon.log import outages
from deadreckon.log.masking import Mask
from deadreckon.log.task_log import TaskLog, check_id
from deadreckon.projections.decide import status
from deadreckon.projections.state import memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas.commands import Resume, Submit
from deadreckon.schemas.values import FilesChoice, Setup
from deadreckon.schemas.wording import counted
from deadreckon.services.agent import providers
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.storage import disk_names

EXIT_STATUS = {"completed": 0, "failed": 1, "stopped": 1, "needs_decision": 3, "completed_with_doubts": 3}
NOT_FINISHED = 4
_DRAIN_SECONDS = 10.0


def run(prompt: str, task_id: str | None, source: str | None, new: bool, flags: Flags) -> int:
    if not prompt.strip() or prompt.encode(errors="replace").decode() != prompt:
        raise UsageError("the prompt must be text in UTF-8, and not empty")
    if source is not None and flags.workspace is not None:
        raise UsageError("give --workspace to work in place or --from to work on a copy, not both")
    settings = configuration.load(**flags.settings)
    prompt = Mask.of(settings, os.environ).value(prompt)  # as it is recorded, so that it finds its task again
    by_flags = setups.chosen(settings, flags)
    origin = {"source": setups.source_of(source)} if source is not None else {}
    setup, _ = changed(Setup(model=""), stated(settings) | by_flags | origin, settings)
    if task_id is not None:
        check_id(task_id)

    async def pick(client: ControlClient) -> str:
        while True:
            # Chosen before we look: if an equal run gets in between, we collide with it and then attach.
            chosen = task_id or await choosing.fresh_id(client, prompt, setup)
            if task_id is not None:
                task, earlier = await choosing.by_id(client, task_id, prompt, new=new), None
            else:
                task, earlier = (None, None) if new else await choosing.by_prompt(client, prompt, setup)
            if task is not None:
                if (public := choosing.place(setup)[1]) not in (None, choosing.place(task.setup)[1]):
                    raise UsageError(f"{task.id} was not started with --from {public}. Choose another id.")
                login = {"source": setup.source} if setup.source and task.files.snapshot is None else {}
                return await _attach(client, task, _restated(settings, task) | by_flags | login, flags.files)
            _check_hosting(settings, setup)
            setups.check_new(setup)
            if setup.workspace is not None and setup.pool is None:
                folder_claim.claim(client.context.home, Path(setup.workspace), chosen).close()
            try:
                await client.command(Submit, chosen, prompt=prompt, setup=setup)
            except Refused:
                continue  # another run made it just now
            inform(
                f"{chosen}: started"
                + (f"; {earlier.id}, with the same prompt, was already finished" if earlier else "")
            )
            if not setup.has_workspace:
                inform("It has no file or shell tools, since neither --workspace nor --from is given.")
            elif setup.pool is None:
                inform(sandbox.notice(setup.sandbox))
            return chosen

    return _execute(settings, flags, pick, task_id)


def _restated(settings: Settings, task: Task) -> dict[str, Any]:
    taken, given = stated(settings, task=task.setup), stated(settings)
    if left := ", ".join(name for name in given if name not in taken and given[name] != getattr(task.setup, name)):
        inform(f"{task.id} keeps its {left}, since it could have written {settings.config}. Flags change them.")
    return taken


def resume(task_id: str, flags: Flags) -> int:
    settings = configuration.load(**flags.settings)
    # Flags alone: a deadreckon.toml where the user happens to stand must not reshape the task.
    changes = setups.chosen(settings, flags)

    async def pick(client: ControlClient) -> str:
        return await _attach(client, await client.task(task_id), changes, flags.files)

    return _execute(settings, flags, pick, check_id(task_id))


def supervise(task_id: str) -> int:
    async def pick(_: ControlClient) -> str:
        return task_id

    return _execute(replace(configuration.load(), wait=math.inf), Flags(), pick, task_id)


def _check_hosting(settings: Settings, setup: Setup) -> None:
    if setup.pool is None and settings.is_outside_client:
        raise UsageError("with only a token, this process cannot host the task's workers. Hand it over: --pool NAME")


async def _attach(client: ControlClient, task: Task, changes: dict[str, Any], files: FilesChoice | None) -> str:
    now = client.context.machine.now()
    standing = status.standing(task, now).status
    if task.life.erasure is not None:
        raise Refused(f"{task.id} was erased. Choose another id.")
    setup, changes = changed(task.setup, changes, client.context.settings)
    _check_hosting(client.context.settings, setup)
    if setup.sandbox is not None and setup.pool is None and setup.has_workspace:
        sandbox.find()
    finished = standing in status.FINISHED and standing != "failed"
    lost = setup.pool is None and (
        choosing.files_are_lost(client.context, task) or setup.workspace != task.setup.workspace
    )
    if setup.pool is None and not finished and task.life.answer is None and not setup.own_loop:
        providers.check(setup)
    if not task.readable:
        return task.id
    if task.leases.current is not None and not finished and standing != "failed":
        inform(f"{task.id}: attached; a worker has it")
        wanted = setup != task.setup or files is not None or standing == "needs_decision" or task.life.stage == "paused"
    elif finished:
        inform(f"{task.id}: attached; it was already finished" + (", and its files are being restored" if lost else ""))
        wanted = (
            lost
            or setup != task.setup
            or bool(task.ledger.open)
            or (task.leases.current is None and not task.leases.released)
        )
    else:
        inform(f"{task.id}: resumed after {counted(task.memory.turns, 'turn')}")
        wanted = True
    if wanted:
        await client.command(Resume, task.id, changes=changes, files=files)
    return task.id


def _execute(
    settings: Settings, flags: Flags, pick: Callable[[ControlClient], Awaitable[str]], task_id: str | None
) -> int:
    terminal.reserve_stdout()
    log_output.for_a_command(logging.INFO)
    outage = max(settings.wait, outages.OUTAGE_SECONDS)

    hosted: list[tuple[Executor, TaskLog]] = []

    async def work() -> int:
        nonlocal task_id
        async with connected(settings, outage) as client:
            task_id = await pick(client)
            return await (_detach(client, task_id, flags) if flags.detach else _host(client, task_id, flags, hosted))

    def outside_calls(task: Task) -> list[Operation]:
        return [op for op in task.ledger.in_flight if op.external and not op.attempts[-1].contract.repeatable]

    async def let_calls_finish() -> None:
        for executor, task in hosted:
            executor.draining.set()
            if calls := outside_calls(task.state):
                inform(f"\nWaiting up to {_DRAIN_SECONDS:g} s for {memory.named(calls)}. Ctrl-C again ends it now.")
                with anyio.move_on_after(_DRAIN_SECONDS):
                    await task.until(lambda state: not outside_calls(state))

    def interrupted() -> int:
        cut_off = [
            op for _, task in hosted for op in task.state.ledger.open.values() if op.external and op.told is None
        ]
        doubt = f" The outcome of {memory.named(cut_off)} is unknown for now." if cut_off else ""
        again = f"deadreckon resume {task_id}" if task_id else "the same command"
        inform(f"\nInterrupted.{doubt} To go on: {again}")
        if flags.as_json:
            terminal.print_json({"id": task_id, "status": "waiting", "answer": None, "interrupted": True})
        return NOT_FINISHED

    return loops.run(until_signalled, work, interrupted, let_calls_finish)


async def _detach(client: ControlClient, task_id: str, flags: Flags) -> int:
    task = await client.task(task_id)
    if task.setup.pool is None:
        background.detach(
            client.context.home, ["supervise", task_id], dict(os.environ), f"task-{disk_names.name_of(task_id)}"
        )
    inform(f"{task_id}: goes on in the background. Watch it with: deadreckon events {task_id} --follow")
    if flags.as_json:
        terminal.print_json(await client.summary(task))
    else:
        terminal.print_text(task_id)
    return 0


@asynccontextmanager
async def hosting(
    client: ControlClient, task_id: str, hosted: list[tuple[Executor, TaskLog]] | None = None
) -> AsyncIterator[Follower]:
    """Run the task's workers here until it rests. They keep its lease to the end of the block."""
    context = client.context
    async with context.log.following(task_id), context.log.open(task_id) as task, background_tasks() as workers:
        follower = Follower(context, task)
        async with follower.showing():
            if task.state.setup.pool is None:
                _check_hosting(context.settings, task.state.setup)
                processes.own_children(context.worker, context.home)
                executor = Executor(context)
                if hosted is not None:
                    hosted.append((executor, task))
                for service in (Snapshotter(context), Agent(context), executor):
                    await workers.start(service.run)
            await follower.until_rest(context.settings.wait)
        yield follower


async def _host(client: ControlClient, task_id: str, flags: Flags, hosted: list[tuple[Executor, TaskLog]]) -> int:
    # The lease is given back only after the report, so that a run that dies now is attached to and not repeated.
    async with hosting(client, task_id, hosted) as follower:
        return await _report(
            client, follower.task, flags.as_json, seen=follower.streamed_turn == follower.task.memory.turns
        )


async def _report(client: ControlClient, task: Task, as_json: bool, *, seen: bool) -> int:
    summary = await client.summary(task)
    if as_json:
        terminal.print_json(summary)
    elif summary.answer and not (seen and terminal.results().isatty() and sys.stderr.isatty()):
        terminal.print_text(summary.answer)
    needs = [item for item in summary.inbox if item.kind not in ("failure", "unattended")]
    inform(f"{task.id}: {summary.status}" if needs and task.life.failure is None else views.headline(summary))
    for item in needs:
        inform(views.inbox_item(item))
    for job in task.ledger.running_jobs:
        inform(f"{job.id} is still running. To end it: deadreckon stop {task.id} --job {job.id}")
    if task.setup.own_loop and summary.status in ("failed", "waiting", "running"):
        inform(f"Nothing is lost. To go on, {views.run_again(task)}")
    elif summary.status == "stopped":
        inform(f"To continue it: deadreckon send {task.id} TEXT --resume")
    elif summary.status in ("failed", "waiting", "running") and "deadreckon resume" not in (summary.reason or ""):
        inform(f"Nothing is lost. To go on: deadreckon resume {task.id}")
    if task.chain.foreign or (task.leases.stall is not None and task.leases.stall.phase == "store"):
        return 1
    return EXIT_STATUS.get(summary.status, NOT_FINISHED)
