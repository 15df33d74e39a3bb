"""Tasks that deadreckon's own agent runs, from Python. All of this runs on our loop."""

import logging
import secrets
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
from msgspec import Struct

from deadreckon.client.engine import Engine
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config import settings as configuration
from deadreckon.config import task_setup
from deadreckon.errors import DeadreckonError, NotFound, Refused, UsageError
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import status
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.projections.views.summary import Summary
from deadreckon.schemas.commands import Command, Resume, Submit
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import Setup
from deadreckon.services.agent import providers
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor import mcp_tools
from deadreckon.services.executor.service import Executor
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.tools.definition import Tool

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class Event(Struct, frozen=True):
    task: str
    n: int
    type: str
    time: datetime
    actor: str
    body: Any


def references(task_id: str, tools: Sequence[Tool[..., Any] | str | Path]) -> tuple[str, ...]:
    """Tools that are passed as objects go in a module that exists only in this process."""
    named = [str(each) for each in tools if not isinstance(each, Tool)]
    named = [*configuration.anchored_tools(named)]
    if objects := [each for each in tools if isinstance(each, Tool)]:
        named.append(f"passed_to_submit_by_the_program_of_{task_id}")
        module = sys.modules[named[-1]] = ModuleType(named[-1])
        vars(module).update({f"tool_{i}": each for i, each in enumerate(objects)})
    return tuple(named)


def new_id() -> str:
    return f"t-{secrets.token_hex(4)}"


async def submit(engine: Engine, task_id: str, prompt: str, chosen: dict[str, Any]) -> None:
    """`chosen` has the parts of the setup that the caller stated."""
    client, settings = engine.client, engine.settings
    try:
        state = await client.task(task_id)
    except NotFound:
        state = None
    recorded = state.setup if state else Setup(model="")
    setup, changes = task_setup.changed(recorded, task_setup.stated(settings, task=recorded) | chosen, settings)
    if state is not None and state.prompt_hash != digest(engine.context.log.mask.value(prompt).encode()):
        raise UsageError(f"{task_id} was started with another prompt. Choose another id, or send it a message.")
    if not setup.model:
        raise UsageError('name a model: client.submit(..., model="openai:NAME"), anthropic:NAME or script:FILE')
    if setup.pool is None:
        engine.check_can_host('Hand it over: client.submit(..., pool="NAME")')
        providers.check(setup)
    if state is None:
        if setup.pool is None:  # a task that exists may need its files back first
            tools = await engine.context.machine.in_thread(lambda: mcp_tools.tried_for(setup))
            providers.check_tools(setup, tools.values())
        try:
            await client.command(Submit, task_id, prompt=prompt, setup=setup)
        except Refused:
            return await submit(engine, task_id, prompt, chosen)
    elif state.readable and (state.leases.current is None or changes):
        await client.command(Resume, task_id, changes=changes)
    return await host(engine, task_id)


def _rests(task: Task, now: float) -> bool:
    standing = status.standing(task, now)
    waits = standing.status == "running" or standing.waits_for in ("worker", "verdict", "timer", "recovery")
    return not waits and not status.is_busy(task, now)


async def host(engine: Engine, task_id: str) -> None:
    """Be the task's worker until it ends or the client closes, unless that is a pool's or a program's job."""
    setup = (await engine.client.task(task_id)).setup
    if task_id in engine.hosted or setup.pool is not None or setup.own_loop or engine.settings.is_outside_client:
        return
    engine.hosted.add(task_id)
    engine.group.start_soon(_host, engine, task_id)


async def _host(engine: Engine, task_id: str) -> None:
    try:
        async with engine.following(task_id, as_worker=True) as (context, task), background_tasks() as workers:
            for service in (Snapshotter(context), Agent(context), Executor(context)):
                await workers.start(service.run)
            state, now = task.state, context.machine.now
            while True:
                seen = state.chain.seq
                if _rests(state, now()) and status.standing(state, now()).status in status.FINISHED:
                    await task.refresh()
                    if state.chain.seq == seen and not state.ledger.running_jobs:
                        return engine.hosted.discard(task_id)
                await task.changed(seen, _POLL_SECONDS, status.may_have_halted)
    except DeadreckonError as error:
        engine.hosted.discard(task_id)
        logger.warning("%s: its worker ended: %s", task_id, error)


async def command(engine: Engine, kind: type[Command], task_id: str, fields: dict[str, Any]) -> None:
    await engine.client.task(task_id)  # an attempt whose worker is dead must be unknown before it can be resolved
    await engine.client.command(kind, task_id, **fields)


class Cursor:
    """Reads a task's events in order, with no gaps."""

    def __init__(self, engine: Engine, live: TaskLog) -> None:
        self._engine, self._live, self._replayed = engine, live, Task(live.state.id)

    async def more(self, after: int) -> list[Event]:
        """Empty once the task has ended or needs a person, or has had no worker for the setting `wait`."""
        context, replayed, live = self._engine.context, self._replayed, self._live
        while True:
            events = []
            async for page in context.log.history(replayed.id, replayed.chain.seq):
                accepted = (chain.accept(replayed, stored.seq, stored.data) for stored in page)
                heads = [event.envelope for event in accepted if event is not None and event.envelope.n > after]
                events += [Event(e.task, e.n, e.type, e.time, e.actor, msgspec.json.decode(e.body)) for e in heads]
                if events:
                    return events
            while live.state.chain.seq <= replayed.chain.seq:
                now = context.machine.now()
                unserved = replayed.leases.current is None and status.is_busy(replayed, now)
                if _rests(replayed, now) or (unserved and now - replayed.updated_at > max(3.0, context.settings.wait)):
                    return []
                await live.changed(replayed.chain.seq, _POLL_SECONDS)


async def show(engine: Engine, task_id: str) -> Summary:
    return await engine.client.summary(await engine.client.task(task_id))
