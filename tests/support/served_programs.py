"""Programs for real workers, over the tools of service_tools.py."""

import asyncio
import os
import signal

from deadreckon import program
from support.service_tools import approved, bare, keyed, request


@program
async def release(task, version: str) -> list:
    await task.call("tag", keyed, text=f"tag {version}")
    await task.sleep("cool-off", 0.1)
    verdicts = [await task.receive(f"verdict-{n}", "ci") for n in range(2)]
    await task.map("bill", keyed, [{"text": f"bill {n}"} for n in range(2)])
    return [*verdicts, await task.step("count", len, version)]


@program
def level(task, left: int) -> int:
    if not left:
        task.call("leaf", keyed, text="leaf")
    return 1 + task.spawn("below", level, left=left - 1).result() if left else 0


@program
async def bill(task, count: int):
    await task.map("bill", keyed, [{"text": f"bill {n}"} for n in range(count)])


@program
async def refund(task):
    await task.call("refund", approved, text="refund")


@program
async def mail(task):
    await task.call("mail", bare, text="mail")


@program
async def lethal(task):
    request("/", {"text": "lethal"})
    os.kill(os.getpid(), signal.SIGKILL)


@program
async def innocent(task):
    """Its step lasts for as long as the service holds it."""
    await task.step("slow", asyncio.to_thread, request, "/", {"text": "innocent"})
