"""What a program has recorded, and the text that it publishes meanwhile, for whoever is outside it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from deadreckon.bus.ports import Message
from deadreckon.client.control import ControlClient
from deadreckon.client.engine import Engine
from deadreckon.client.workers import POLL_SECONDS
from deadreckon.concurrency.groups import background_tasks
from deadreckon.concurrency.waiting import Mailbox
from deadreckon.projections.decide import status
from deadreckon.schemas import subjects
from deadreckon.schemas.signals import Live

Parts = Mailbox[str | None]
"""None ends them."""


async def value(client: ControlClient, task_id: str, name: str, default: Any) -> Any:
    step = (await client.task(task_id)).program.steps.get(name)
    return default if step is None else await client.context.unpack(task_id, step.value, "read")


async def values(client: ControlClient, task_id: str, prefix: str) -> dict[str, Any]:
    steps = [step for name, step in (await client.task(task_id)).program.steps.items() if name.startswith(prefix)]
    return {step.name: await client.context.unpack(task_id, step.value, "read") for step in steps}


@asynccontextmanager
async def live(engine: Engine, task_id: str, name: str) -> AsyncIterator[Parts]:
    parts = Parts()

    async def listen(messages: AsyncIterator[Message]) -> None:
        async for message in messages:
            with suppress(msgspec.DecodeError):
                if (part := msgspec.json.decode(message.data, type=Live)).name == name:
                    parts.put(part.text)

    async def end() -> None:
        state, now = task.state, context.machine.now
        ends = (*status.FINISHED, "needs_decision")
        while name not in state.program.steps and status.standing(state, now()).status not in ends:
            await task.changed(state.chain.seq, POLL_SECONDS)
        parts.put(None)

    async with (
        engine.following(task_id) as (context, task),
        context.bus.subscribe(subjects.live(task_id)) as messages,
        background_tasks() as group,
    ):
        group.start_soon(listen, messages)
        group.start_soon(end)
        yield parts
