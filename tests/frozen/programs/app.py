"""A user's registered programs."""

from contextlib import suppress

from tools import post

import deadreckon


@deadreckon.program
async def review(task, path: str) -> str:
    return f"{path} is fine"


@deadreckon.program
async def ship(task) -> str:
    await task.call("pack", post, text="packed")
    address = await task.receive("address", topic="go")
    return (await task.call("send", post, text=address))["posted"]


@deadreckon.program
async def release(task) -> str:
    await task.sleep("cool-off", 0.01)
    with suppress(deadreckon.WaitTimeout):
        await task.receive("veto", topic="veto", timeout=0.01)
    await task.call("announce", post, text=await task.receive("verdict", topic="ci"))
    await task.map("bill", post, [{"text": f"bill {n}"} for n in range(2)])
    reviewed = await (await task.spawn("review", review, path="a.py")).result()
    shipped = await (await task.spawn("ship", ship)).result()
    await task.call("close", post, text="closed")
    return f"{reviewed}, {shipped}"
