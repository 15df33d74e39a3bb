"""Registered programs, served in this process on the stack that tests share."""

from contextlib import asynccontextmanager

import anyio

from support.rig import PATIENCE


@asynccontextmanager
async def serving(client, task_id, *programs):
    """In a pool of the test's own."""
    with anyio.fail_after(PATIENCE):
        async with client.serve(*programs, pool=task_id):
            yield


async def event(handle, kind, after=0, **body):
    """The first such event. It waits for it even while the task needs a person."""
    while True:
        async for each in handle.events(after):
            if each.type == kind and body.items() <= each.body.items():
                return each
            after = each.n
        await anyio.sleep(0.05)


async def unloaded(handle, after=0):
    """The event by which its program left its worker."""
    while "unloaded" not in (released := await event(handle, "lease_released", after)).body:
        after = released.n
    return released
